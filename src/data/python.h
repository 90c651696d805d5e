// Runs the Python package upcast_data, one request to a process.
#pragma once

#include <filesystem>

#include "src/support/error.h"
#include "src/support/json.h"

namespace upcast {

// The package's folder: beside the program in a build tree, under share/upcast in an installed prefix.
std::filesystem::path python_package();

// Of its source. It is part of every name in the cache.
std::string python_package_hash();

// Returns the result. What the package holds against the user's files is an InputError, and any other failure
// a SystemError. The interpreter is $UPCAST_PYTHON, or else the first of: python3 beside the program, the
// checkout's environment, python3 on the PATH.
Json run_python(const Json& request);

}  // namespace upcast
