#include "src/engine/trace.h"

#include "dist/together.h"

namespace upcast {
namespace {

// A few dozen updates of a large model, which is as much as anyone reads.
constexpr size_t kMostEvents = 20000;

}  // namespace

Trace::Trace(dist::Job& job, dist::Communicator& world) : job_(job), world_(world) {
  job.barrier();
  start_ = std::chrono::steady_clock::now();
  events_.push_back({{"name", "process_name"},
                     {"ph", "M"},
                     {"pid", job.rank()},
                     {"args", {{"name", "rank " + std::to_string(job.rank()) + " on " + job.host()}}}});
}

double Trace::microseconds() const {
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start_).count();
}

std::string Trace::text() const {
  const std::vector<std::string> by_rank = dist::gather_on_rank_zero(job_, events_.dump());
  if (job_.rank() != 0) return "";
  std::string events;
  for (const std::string& array : by_rank)
    events += (events.empty() ? "" : ",\n") + array.substr(1, array.size() - 2);
  return R"({"traceEvents":[)" + events + "]}\n";
}

Trace::Span::Span(Trace* trace, std::string name)
    : trace_(trace && trace->events_.size() < kMostEvents ? trace : nullptr),
      name_(std::move(name)),
      range_(name_.c_str()) {
  if (trace_) start_ = trace_->microseconds();
}

Trace::Span::~Span() noexcept(false) {
  if (!trace_ || std::uncaught_exceptions() > 0) return;
  trace_->world_.synchronize();
  trace_->events_.push_back({{"name", name_},
                             {"ph", "X"},
                             {"pid", trace_->job_.rank()},
                             {"tid", 0},
                             {"ts", start_},
                             {"dur", trace_->microseconds() - start_}});
}

}  // namespace upcast
