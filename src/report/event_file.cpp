#include "src/report/event_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdlib>

namespace upcast {
namespace {

static_assert(std::endian::native == std::endian::little);

// Field numbers of TensorBoard's event.proto and summary.proto.
enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };
enum ValueField { kTag = 1, kSimpleValue = 2 };
constexpr int kSummaryValue = 1;
constexpr int kSessionStatus = 1;
constexpr int kSessionStart = 1;

enum WireType { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };

template <class T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(int number, WireType type, const std::string& bytes) {
  return varint(number << 3 | type) + (type == kLengthDelimited ? varint(bytes.size()) : "") + bytes;
}

// CRC-32C, rotated and offset as TFRecord requires.
std::string checksum(std::string_view bytes) {
  uint32_t crc = 0xffffffff;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
  }
  return bytes_of<uint32_t>(std::rotr(~crc, 15) + 0xa282ead8);
}

// TensorBoard reads a folder's files in the order of their names. A count keeps that order where a time would
// not: on nodes whose clocks differ.
File create_next(const fs::path& folder) {
  constexpr std::string_view kPrefix = "events.out.tfevents.";
  make_folders(folder);
  int64_t last = 0;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kPrefix))
      last = std::max<int64_t>(last, std::strtoll(&name[kPrefix.size()], nullptr, 10));
  }
  return File::create(folder / fmt::format("{}{:010}.upcast", kPrefix, last + 1));
}

}  // namespace

EventFile::EventFile(const fs::path& folder, int64_t first_step) : file_(create_next(folder)) {
  write_event(0, field(kFileVersion, kLengthDelimited, "brain.Event:2"));
  write_event(first_step,
              field(kSessionLog, kLengthDelimited, field(kSessionStatus, kVarint, varint(kSessionStart))));
}

void EventFile::add_scalars(int64_t step, const std::vector<std::pair<std::string, double>>& scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    summary += field(kSummaryValue, kLengthDelimited,
                     field(kTag, kLengthDelimited, tag) +
                         field(kSimpleValue, kFixed32, bytes_of(static_cast<float>(value))));
  }
  write_event(step, field(kSummary, kLengthDelimited, summary));
}

void EventFile::write_event(int64_t step, std::string_view payload) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  std::string event = field(kWallTime, kFixed64, bytes_of(now.count())) + field(kStep, kVarint, varint(step));
  event += payload;
  const std::string length = bytes_of<uint64_t>(event.size());
  const std::string record = length + checksum(length) + event + checksum(event);
  file_.write(size_, std::as_bytes(std::span(record)));
  size_ += std::ssize(record);
}

}  // namespace upcast
