// The job's exchanges of strings. They are built from sends and receives, because MPI's collectives must know
// the lengths beforehand, and Open MPI's nonblocking all-gather sends from every rank to every other.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "dist/backend.h"
#include "dist/mpi_calls.h"
#include "dist/routes.h"
#include "dist/together.h"

namespace upcast::dist {
namespace {

constexpr int kFanOut = 4;

// Strings travel end to end, each after its length.
using Length = uint64_t;

void append(std::string& packet, std::string_view text) {
  const Length length = text.size();
  packet.append(reinterpret_cast<const char*>(&length), sizeof length).append(text);
}

Length first_length(std::string_view packet) {
  Length length = 0;
  std::memcpy(&length, packet.data(), sizeof length);
  return length;
}

std::string pack(std::span<const std::string> texts) {
  std::string packet;
  for (const std::string& text : texts) append(packet, text);
  return packet;
}

void unpack(std::string_view packet, std::vector<std::string>& texts) {
  while (!packet.empty()) {
    texts.emplace_back(packet.substr(sizeof(Length), first_length(packet)));
    packet.remove_prefix(sizeof(Length) + texts.back().size());
  }
}

struct Letter {
  int peer;
  std::string_view text;
};

// Spans one host collective, for the watchdog.
class HostCollective {
 public:
  explicit HostCollective(Vitals& vitals) : vitals_(vitals) {
    ++vitals_.host_started;
    ++vitals_.progress;
  }
  ~HostCollective() { ++vitals_.host_finished; }

  // Sends the letters, and returns one text from each of `senders`. A text's length and opening go first.
  // Most texts end there, and take one message.
  std::vector<std::string> swap(std::span<const Letter> letters, std::span<const int> senders) {
    constexpr size_t kOpeningBytes = 32000;
    std::vector<std::string> openings(letters.size());
    std::vector<std::string> texts(senders.size(), std::string(sizeof(Length) + kOpeningBytes, '\0'));
    std::vector<Send> sends(letters.size());
    std::vector<Receive> receives(senders.size());
    for (size_t i = 0; i < letters.size(); ++i) {
      const Length length = letters[i].text.size();
      openings[i]
          .assign(reinterpret_cast<const char*>(&length), sizeof length)
          .append(letters[i].text.substr(0, kOpeningBytes));
      sends[i] = {letters[i].peer, std::as_bytes(std::span(openings[i]))};
    }
    for (size_t i = 0; i < senders.size(); ++i)
      receives[i] = {senders[i], std::as_writable_bytes(std::span(texts[i]))};
    exchange(sends, receives, kHostTag, vitals_.progress);

    const auto rest = [&](auto bytes) { return bytes.subspan(std::min(bytes.size(), kOpeningBytes)); };
    for (size_t i = 0; i < letters.size(); ++i)
      sends[i].bytes = rest(std::as_bytes(std::span(letters[i].text)));
    for (size_t i = 0; i < senders.size(); ++i) {
      const Length length = first_length(texts[i]);
      texts[i].erase(0, sizeof length).resize(length);
      receives[i].bytes = rest(std::as_writable_bytes(std::span(texts[i])));
    }
    exchange(sends, receives, kHostTag, vitals_.progress);
    return texts;
  }

 private:
  Vitals& vitals_;
};

std::vector<std::string> all_gather_in(const Group& group, Vitals& vitals, std::string_view mine) {
  HostCollective collective(vitals);
  std::vector<std::string> all = {std::string(mine)};  // from this member's on
  for (const std::vector<Hop>& round : all_gather_rounds(group.rank, group.size())) {
    std::vector<std::string> packets(round.size());
    std::vector<Letter> letters;
    std::vector<int> senders;
    for (size_t i = 0; i < round.size(); ++i) {
      packets[i] = pack(std::span(all).first(round[i].parts));
      letters.push_back({group.members[round[i].to], packets[i]});
      senders.push_back(group.members[round[i].from]);
    }
    for (const std::string& packet : collective.swap(letters, senders)) unpack(packet, all);
  }
  std::ranges::rotate(all, all.end() - group.rank);
  return all;
}

}  // namespace

void Job::barrier() {
  if (size() == 1) return;
  const HostCollective collective(state_->vitals);
  MPI_Request request = MPI_REQUEST_NULL;
  call_mpi(MPI_Ibarrier, MPI_COMM_WORLD, &request);
  wait_for_all({&request, 1}, state_->vitals.progress);
}

std::string Job::broadcast(std::string_view from_rank_zero) {
  if (size() == 1) return std::string(from_rank_zero);
  HostCollective collective(state_->vitals);
  const RankTree tree{size(), kFanOut};
  const int parent = tree.parent(rank());
  std::string text =
      rank() == 0 ? std::string(from_rank_zero) : std::move(collective.swap({}, {&parent, 1})[0]);
  std::vector<Letter> letters;
  for (const int child : tree.children(rank())) letters.push_back({child, text});
  collective.swap(letters, {});
  return text;
}

std::vector<std::string> Job::all_gather(std::string_view mine) {
  if (size() == 1) return {std::string(mine)};
  Group world{RankList(size()), rank()};
  std::iota(world.members.begin(), world.members.end(), 0);
  return all_gather_in(world, state_->vitals, mine);
}

std::vector<std::string> Job::all_gather_on_host(std::string_view mine) {
  if (size() == 1) return {std::string(mine)};
  return all_gather_in({state_->local_ranks, local_rank()}, state_->vitals, mine);
}

// Each round joins kFanOut runs of consecutive ranks, on the first rank of the first.
std::vector<std::string> gather_on_rank_zero(Job& job, std::string_view mine) {
  if (job.size() == 1) return {std::string(mine)};
  HostCollective collective(job.state().vitals);
  std::string packet;
  append(packet, mine);
  for (int run = 1; run < job.size(); run *= kFanOut) {
    if (const int place = job.rank() % (run * kFanOut); place != 0) {
      const Letter letter{job.rank() - place, packet};
      collective.swap({&letter, 1}, {});
      return {};
    }
    std::vector<int> senders;
    for (int sender = job.rank() + run; sender < std::min(job.rank() + run * kFanOut, job.size());
         sender += run)
      senders.push_back(sender);
    for (const std::string& more : collective.swap({}, senders)) packet += more;
  }
  std::vector<std::string> all;
  unpack(packet, all);
  return all;
}

}  // namespace upcast::dist
