// What `upcast push` (upcast.pushing) has to know of an adapter or a merge. It asks by running the program
// with the words `--describe-upload adapter|merge TARGET [key=value ...]`, which are not for users.
#pragma once

#include <span>
#include <string>

namespace upcast {

bool asks_about_upload(std::span<const std::string> words);

// Prints a JSON object, and returns the exit status. Throws InputError if there is no such output.
int describe_upload(std::span<const std::string> words);

}  // namespace upcast
