// The warnings that this process has printed, kept until their run records them. Any thread may call these.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace upcast {

// `label` is that of set_log_label(). A warning without one concerns every run of the job.
void keep_warning(std::string_view label, std::string_view text);

// Those that concern the run `label`, and that it has not taken yet.
std::vector<std::string> take_warnings(const std::string& label);

}  // namespace upcast
