// Carries the watchdogs' messages over MPI.
#pragma once

#include <mpi.h>

#include <list>
#include <optional>
#include <string>
#include <string_view>

#include "dist/watchdog_message.h"

namespace upcast::dist {

// Nothing here waits for a peer.
class Mailbox {
 public:
  Mailbox();

  void send(int peer, const Pulse& pulse, std::string_view text = {});
  bool all_sent();
  std::optional<Message> receive();
  void close();

 private:
  struct Outgoing {
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void listen();

  std::string incoming_;
  MPI_Request request_ = MPI_REQUEST_NULL;
  std::list<Outgoing> outgoing_;
};

}  // namespace upcast::dist
