#include "dist/mpi_calls.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace upcast::dist {
namespace {

using namespace std::chrono_literals;

// Some transports move data only while they are polled, and each finished piece resets the Backoff to fast
// polling. Small pieces also keep each call short, so that the watchdog gets the lock.
constexpr size_t kPieceBytes = size_t{1} << 20;
// Bounds the requests in flight per peer.
constexpr size_t kRoundBytes = 16 * kPieceBytes;

}  // namespace

std::mutex& mpi_mutex() {
  static std::mutex mutex;
  return mutex;
}

void check_mpi(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw std::runtime_error("MPI failed: " + std::string(text.data(), length));
}

void Backoff::pause() const {
  const auto waited = std::chrono::steady_clock::now() - start_;
  if (waited < 200us) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 32, 5ms));
  }
}

void wait_for_all(std::span<MPI_Request> requests, std::atomic<uint64_t>& progress) {
  std::vector<int> indices(requests.size());
  Backoff backoff;
  for (size_t left = requests.size(); left > 0;) {
    int done = 0;
    call_mpi(MPI_Testsome, static_cast<int>(requests.size()), requests.data(), &done, indices.data(),
             MPI_STATUSES_IGNORE);
    if (done == 0) {
      backoff.pause();
      continue;
    }
    left -= done;
    ++progress;
    backoff.reset();
  }
}

void exchange(std::span<const Send> sends, std::span<const Receive> receives, Tag tag,
              std::atomic<uint64_t>& progress) {
  std::vector<MPI_Request> requests;
  for (size_t begin = 0;; begin += kRoundBytes) {
    const auto post = [&](auto function, const auto& transfer) {
      const size_t end = std::min(begin + kRoundBytes, transfer.bytes.size());
      for (size_t at = begin; at < end; at += kPieceBytes) {
        call_mpi(function, transfer.bytes.data() + at, static_cast<int>(std::min(kPieceBytes, end - at)),
                 MPI_BYTE, transfer.peer, tag, MPI_COMM_WORLD, &requests.emplace_back());
      }
    };
    for (const Receive& receive : receives) post(MPI_Irecv, receive);
    for (const Send& send : sends) post(MPI_Isend, send);
    if (requests.empty()) return;
    wait_for_all(requests, progress);
    requests.clear();
  }
}

}  // namespace upcast::dist
