#include "src/support/python_syntax.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <vector>

#include "src/support/error.h"
#include "src/support/utf8.h"

namespace upcast {
namespace {

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kOctal = "01234567";

bool is_among(char c, std::string_view set) {
  return set.find(c) != std::string_view::npos;
}

// An escape takes any meaning away from punctuation, in both dialects.
std::string literal(char c) {
  return std::ispunct(static_cast<unsigned char>(c)) != 0 ? std::string{'\\', c} : std::string(1, c);
}

class Speller {
 public:
  explicit Speller(std::string_view pattern) : rest_(pattern) {}

  std::string spell() {
    while (!rest_.empty()) item(next());
    if (open_.size() > 1) throw InputError("a '(' is never closed");
    return spelt_;
  }

 private:
  struct Group {
    int number = 0;  // 0 unless it captures
    bool verbose = false;
    std::string_view closing = ")";
  };

  char next() {
    if (rest_.empty()) throw InputError("it ends too early");
    const char c = rest_.front();
    rest_.remove_prefix(1);
    return c;
  }

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  std::string take_among(std::string_view set, size_t most = std::string::npos) {
    std::string taken;
    while (taken.size() < most && !rest_.empty() && is_among(rest_.front(), set)) taken += next();
    return taken;
  }

  std::string take_until(char end) {
    std::string taken;
    for (char c = next(); c != end; c = next()) taken += c;
    return taken;
  }

  void write(std::string_view text, bool repeatable = true) {
    spelt_ += text;
    repeatable_ = repeatable;
    at_start_ = false;
  }

  void item(char c) {
    if (open_.back().verbose && is_among(c, " \t\n\r\v\f#")) {
      if (c == '#') rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    } else if (c == '\\') {
      const bool is_anchor = !rest_.empty() && is_among(rest_.front(), "AZbB");
      write(escape(/*in_set=*/false), !is_anchor);
    } else if (c == '[') {
      write(set());
    } else if (c == '(') {
      open();
    } else if (c == ')') {
      if (open_.size() == 1) throw InputError("a ')' closes nothing");
      write(open_.back().closing);
      open_.pop_back();
    } else if (c == '{') {
      braces();
    } else if (is_among(c, "*+?")) {
      repeat(std::string(1, c));
    } else {
      write(std::string(1, c), !is_among(c, "^$|"));
    }
  }

  void repeat(const std::string& count) {
    if (!repeatable_) throw InputError("'{}' has nothing to repeat", count);
    write(count + take_among("?+", 1), false);
  }

  void braces() {
    const std::string_view before = rest_;
    const std::string least = take_among(kDigits);
    const std::string most = take(",") ? "," + take_among(kDigits) : "";
    if (!(least + most).empty() && take("}")) {
      repeat("{" + (least.empty() ? "0" : least) + most + "}");
    } else {
      rest_ = before;
      write("\\{");
    }
  }

  // Python has no POSIX classes: in [[:alpha:]] the set ends at the first ']'.
  std::string set() {
    std::string members = take("^") ? "[^" : "[";
    if (take("]")) members += "\\]";
    while (!take("]")) {
      if (rest_.empty()) throw InputError("a '[' is never closed");
      const char c = next();
      members += c == '\\' ? escape(/*in_set=*/true) : c == '-' ? "-" : literal(c);
    }
    return members + "]";
  }

  std::string escape(bool in_set) {
    const char c = next();
    if (is_among(c, in_set ? "afnrtdDsSwWb" : "afnrtdDsSwWbAB")) return {'\\', c};
    if (c == 'Z' && !in_set) return "\\z";
    if (c == 'v') return "\\x0b";
    if (is_among(c, "xuU")) {
      const size_t length = c == 'x' ? 2 : c == 'u' ? 4 : 8;
      const std::string digits = take_among("0123456789abcdefABCDEF", length);
      if (digits.size() < length) throw InputError("\\{} needs {} hexadecimal digits", c, length);
      return "\\x{" + digits + "}";
    }
    if (is_among(c, in_set ? kOctal : kDigits)) return numbered_escape(c, in_set);
    if (c == 'N') throw InputError("Upcast does not know characters by name. Write the character for \\N");
    if (std::isalnum(static_cast<unsigned char>(c)) != 0) throw InputError("\\{} is not an escape", c);
    return literal(c);
  }

  std::string numbered_escape(char first, bool in_set) {
    const bool three_digits = is_among(first, kOctal) && rest_.size() >= 2 && is_among(rest_[0], kOctal) &&
                              is_among(rest_[1], kOctal);
    if (!in_set && first != '0' && !three_digits) return reference(std::stoi(first + take_among(kDigits, 1)));
    const std::string digits = first + take_among(kOctal, 2);
    if (digits.size() == 3 && first > '3') throw InputError("\\{} is above \\377", digits);
    return "\\o{" + digits + "}";
  }

  std::string reference(int number) const {
    if (number > groups_ || std::ranges::count(open_, number, &Group::number) > 0)
      throw InputError("it refers to group {} before that has ended", number);
    return fmt::format("\\g{{{}}}", number);
  }

  int group_named(const std::string& name) const {
    const auto found = names_.find(name);
    if (found == names_.end()) throw InputError("no group is named '{}'", name);
    return found->second;
  }

  void name_next_group(const std::string& name) {
    const auto in_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c >= 0x80; };
    if (name.empty() || is_among(name[0], kDigits) || !std::ranges::all_of(name, in_name))
      throw InputError("'{}' cannot name a group", name);
    if (!names_.emplace(name, groups_ + 1).second) throw InputError("two groups are named '{}'", name);
  }

  void enter(std::string_view opening, int number = 0) {
    open_.push_back({number, open_.back().verbose});
    write(opening, false);
  }

  void open() {
    if (!take("?")) {
      enter("(", ++groups_);
    } else if (take("P<")) {
      name_next_group(take_until('>'));
      enter("(", ++groups_);
    } else if (take("P=")) {
      write(reference(group_named(take_until(')'))));
    } else if (take("#")) {
      take_until(')');
    } else if (take("(")) {
      const std::string group = take_until(')');
      const bool is_number = !group.empty() && group.find_first_not_of(kDigits) == std::string::npos;
      enter(fmt::format("(?({})", is_number ? group : std::to_string(group_named(group))));
    } else if (take("<")) {
      const std::string kind = take_among("=!", 1);
      if (kind.empty()) throw InputError("a named group is written (?P<name>...)");
      // Python requires a look-behind's alternatives to have one length. PCRE2 does so only
      // inside a nested group.
      enter("(?<" + kind + "(?:");
      open_.back().closing = "))";
    } else if (const std::string kind = take_among(":=!>", 1); !kind.empty()) {
      enter("(?" + kind);
    } else {
      flags();
    }
  }

  // Verbose mode is applied here. The flags a and u change nothing for the ASCII names that are matched.
  void flags() {
    const std::string on = take_among("aimsux");
    const bool has_off = take("-");
    const std::string off = has_off ? take_among("imsx") : "";
    const bool is_global = !has_off && take(")");
    const bool conflict =
        on.find_first_of(off) != std::string::npos || (is_among('a', on) && is_among('u', on));
    if ((has_off ? off : on).empty() || conflict || (!is_global && !take(":")))
      throw InputError("'(?' starts no group and no flags that Python knows");
    if (is_global && !at_start_) {
      throw InputError("the flags (?{0}) are not at the very start of what PEFT matches. Write (?{0}:...)",
                       on);
    }
    const auto shared = [](std::string letters) {
      std::erase_if(letters, [](char c) { return !is_among(c, "ims"); });
      return letters;
    };
    const std::string setting = "(?" + shared(on) + (shared(off).empty() ? "" : "-") + shared(off);
    if (is_global) {
      spelt_ += setting + ")";
    } else {
      enter(setting + ":");
    }
    if (is_among('x', on + off)) open_.back().verbose = is_among('x', on);
  }

  std::string_view rest_;
  std::string spelt_;
  std::vector<Group> open_ = {Group()};  // the first is the whole pattern
  std::map<std::string, int> names_;
  int groups_ = 0;
  bool repeatable_ = false;  // of the last item
  bool at_start_ = true;
};

}  // namespace

std::string pcre2_spelling(std::string_view pattern) {
  if (!is_utf8(pattern)) throw InputError("it is not UTF-8");
  return Speller(pattern).spell();
}

}  // namespace upcast
