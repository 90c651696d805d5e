// Preloaded into a rank, it lists the rank's sends, and its use of the files under $COUNTED_FOLDER, in
// $CALL_LOGS/RANK. tests/harness/rank_counts.py reads those lists. A line is "SECONDS VERB BYTES OBJECT".
#undef _FORTIFY_SOURCE  // which defines some of these functions inline

#include <dlfcn.h>
#include <fcntl.h>
#include <mpi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdarg>
#include <cstdlib>
#include <string>
#include <string_view>

namespace {

const char* required(const char* variable) {
  const char* value = std::getenv(variable);
  if (value == nullptr) std::abort();
  return value;
}

// Each line is written at once, since a rank may end without running destructors.
void note(std::string_view verb, int64_t bytes, std::string_view object) {
  static const auto log =
      syscall(SYS_openat, AT_FDCWD,
              (std::string(required("CALL_LOGS")) + '/' + required("OMPI_COMM_WORLD_RANK")).c_str(),
              O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  std::string line = std::to_string(now.count());
  line.append(" ").append(verb).append(" ").append(std::to_string(bytes)).append(" ").append(object) += '\n';
  if (syscall(SYS_write, log, line.data(), line.size()) != std::ssize(line)) std::abort();
}

void note_file(std::string_view verb, int descriptor, int64_t bytes) {
  if (descriptor < 0 || bytes < 0) return;
  const int error = errno;
  std::array<char, 4096> path{};
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  if (readlink(link.c_str(), path.data(), path.size() - 1) > 0 &&
      std::string_view(path.data()).starts_with(required("COUNTED_FOLDER"))) {
    note(verb, bytes, path.data());
  }
  errno = error;
}

template <class Function>
Function* next(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

template <class... Args>
ssize_t transfer(std::string_view verb, long call, int descriptor, Args... args) {
  const ssize_t bytes = syscall(call, descriptor, args...);
  note_file(verb, descriptor, bytes);
  return bytes;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved ones
extern "C" {

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const bool creates = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = creates ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  const auto descriptor = static_cast<int>(syscall(SYS_openat, AT_FDCWD, path, flags, mode));
  note_file("open", descriptor, 0);
  return descriptor;
}

ssize_t read(int descriptor, void* data, size_t bytes) {
  return transfer("read", SYS_read, descriptor, data, bytes);
}

ssize_t pread(int descriptor, void* data, size_t bytes, off_t offset) {
  return transfer("read", SYS_pread64, descriptor, data, bytes, offset);
}

ssize_t write(int descriptor, const void* data, size_t bytes) {
  return transfer("write", SYS_write, descriptor, data, bytes);
}

ssize_t pwrite(int descriptor, const void* data, size_t bytes, off_t offset) {
  return transfer("write", SYS_pwrite64, descriptor, data, bytes, offset);
}

// What code that is built with _FILE_OFFSET_BITS=64 calls.
[[gnu::alias("open")]] int open64(const char*, int, ...);
[[gnu::alias("pread")]] ssize_t pread64(int, void*, size_t, off_t);
[[gnu::alias("pwrite")]] ssize_t pwrite64(int, const void*, size_t, off_t);

// Upcast sends only bytes.
int MPI_Isend(const void* data, int bytes, MPI_Datatype type, int peer, int tag, MPI_Comm group,
              MPI_Request* request) {
  static auto* const send = next<decltype(MPI_Isend)>("MPI_Isend");
  note("send", bytes, std::to_string(tag) + ' ' + std::to_string(peer));
  return send(data, bytes, type, peer, tag, group, request);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
