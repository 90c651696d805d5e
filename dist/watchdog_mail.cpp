#include "dist/watchdog_mail.h"

#include <cstring>

#include "dist/mpi_calls.h"

namespace upcast::dist {
namespace {

constexpr size_t kLongestText = 60000;

}  // namespace

Mailbox::Mailbox() : incoming_(sizeof(Pulse) + kLongestText, '\0') {
  listen();
}

void Mailbox::send(int peer, const Pulse& pulse, std::string_view text) {
  Outgoing& out = outgoing_.emplace_back();
  out.bytes.assign(reinterpret_cast<const char*>(&pulse), sizeof pulse).append(text.substr(0, kLongestText));
  // A peer that cannot be reached shows as a silent one.
  const std::lock_guard lock(mpi_mutex());
  if (MPI_Isend(out.bytes.data(), static_cast<int>(out.bytes.size()), MPI_BYTE, peer, kWatchdogTag,
                MPI_COMM_WORLD, &out.request) != MPI_SUCCESS) {
    outgoing_.pop_back();
  }
}

bool Mailbox::all_sent() {
  const std::lock_guard lock(mpi_mutex());
  while (!outgoing_.empty()) {
    int done = 0;
    if (MPI_Test(&outgoing_.front().request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0) break;
    outgoing_.pop_front();
  }
  return outgoing_.empty();
}

std::optional<Message> Mailbox::receive() {
  int done = 0;
  MPI_Status status;
  call_mpi(MPI_Test, &request_, &done, &status);
  if (done == 0) return std::nullopt;
  int length = 0;
  call_mpi(MPI_Get_count, &status, MPI_BYTE, &length);
  Message message{status.MPI_SOURCE, {}, incoming_.substr(sizeof(Pulse), length - sizeof(Pulse))};
  std::memcpy(&message.pulse, incoming_.data(), sizeof(Pulse));
  listen();
  return message;
}

void Mailbox::close() {
  call_mpi(MPI_Cancel, &request_);
  call_mpi(MPI_Wait, &request_, MPI_STATUS_IGNORE);
}

void Mailbox::listen() {
  call_mpi(MPI_Irecv, incoming_.data(), static_cast<int>(incoming_.size()), MPI_BYTE, MPI_ANY_SOURCE,
           kWatchdogTag, MPI_COMM_WORLD, &request_);
}

}  // namespace upcast::dist
