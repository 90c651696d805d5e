// What forward keeps for backward, in place of an autograd graph. A module pushes a record, a struct of its
// own, and its backward pops it. Weights never go on the tape, because their buffer is refilled meanwhile.
#pragma once

#include <c10/util/Exception.h>
#include <c10/util/Type.h>

#include <any>
#include <vector>

namespace upcast {

class Tape {
 public:
  template <class Record>
  void push(Record record) {
    records_.emplace_back(std::move(record));
  }

  // Backward visits modules in the reverse order of forward. A record of another type shows that it has not.
  template <class Record>
  Record pop() {
    Record* top = records_.empty() ? nullptr : std::any_cast<Record>(&records_.back());
    TORCH_CHECK(top != nullptr, "backward expected ", c10::demangle_type<Record>(),
                " on the tape, and found ",
                records_.empty() ? "nothing" : c10::demangle(records_.back().type().name()));
    Record record = std::move(*top);
    records_.pop_back();
    return record;
  }

  bool empty() const { return records_.empty(); }

 private:
  std::vector<std::any> records_;
};

}  // namespace upcast
