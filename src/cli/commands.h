// The commands of the program. Each runs on every rank, and returns the exit status.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "dist/job.h"

namespace upcast {

// What follows the command's name: [CONFIG.yaml | RUN_DIR] [key=value ...].
struct Arguments {
  std::string target;  // may be empty
  std::vector<std::string> overrides;
  std::map<std::string, std::string> options;  // --name VALUE, by name (command_list.h)
  std::vector<std::string> folders;            // of `compare`, which has no target and no overrides
};

int train_command(dist::Job& job, const Arguments& arguments);
int eval_command(dist::Job& job, const Arguments& arguments);
int generate_command(dist::Job& job, const Arguments& arguments);
int merge_command(dist::Job& job, const Arguments& arguments);
int export_command(dist::Job& job, const Arguments& arguments);
int prepare_command(dist::Job& job, const Arguments& arguments);
int plan_command(dist::Job& job, const Arguments& arguments);
int inspect_command(dist::Job& job, const Arguments& arguments);
int compare_command(dist::Job& job, const Arguments& arguments);
int doctor_command(dist::Job& job, const Arguments& arguments);
int config_command(dist::Job& job, const Arguments& arguments);
int init_command(dist::Job& job, const Arguments& arguments);

}  // namespace upcast
