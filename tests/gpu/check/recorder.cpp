// Records what a GPU runs during training, for timeline.py. NVTX loads it into an unchanged program:
//   NVTX_INJECTION64_PATH=gpu_recorder.so UPCAST_TIMELINES=FOLDER upcast train ...
// CUPTI starts at the first range called "update", so loading is not recorded. Each process writes
// FOLDER/PID.tsv, with the columns kind, start, end (both in ns) and name. The kinds are update, kernel,
// copy, fill and error.
#include <cupti.h>
#include <cxxabi.h>
#include <unistd.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <new>
#include <string>
#include <string_view>
#include <unordered_map>

#define NVTX_NO_IMPL  // only its types
#include <nvtx3/nvToolsExt.h>

#include "kernels/ranges.h"

namespace {

constexpr size_t kBufferBytes = size_t{4} << 20;

// Later versions of these records add fields at their ends, so the same code reads CUDA 12's and 13's.
using KernelRecord = CUpti_ActivityKernel9;
using CopyRecord = CUpti_ActivityMemcpy5;
#if CUDA_VERSION >= 13000
static_assert(offsetof(KernelRecord, end) == offsetof(CUpti_ActivityKernel10, end) &&
              offsetof(KernelRecord, name) == offsetof(CUpti_ActivityKernel10, name) &&
              offsetof(CopyRecord, end) == offsetof(CUpti_ActivityMemcpy6, end));
#endif

// The trainer's thread and CUPTI's both write.
class Log {
 public:
  Log() {
    const char* folder = std::getenv("UPCAST_TIMELINES");
    const std::string path =
        std::string(folder != nullptr ? folder : ".") + "/" + std::to_string(getpid()) + ".tsv";
    file_.open(path);
    if (!file_) std::perror(path.c_str());
  }

  void write(std::string_view kind, uint64_t start, uint64_t end, std::string_view name) {
    const std::scoped_lock lock(mutex_);
    file_ << kind << '\t' << start << '\t' << end << '\t' << (kind == "kernel" ? demangled(name) : name)
          << '\n';
  }

  void flush() {
    const std::scoped_lock lock(mutex_);
    file_.flush();
  }

 private:
  std::string_view demangled(std::string_view symbol) {
    const auto [entry, added] = names_.try_emplace(std::string(symbol), symbol);
    if (added && symbol.starts_with("_Z")) {
      char* name = abi::__cxa_demangle(entry->first.c_str(), nullptr, nullptr, nullptr);
      if (name != nullptr) entry->second = name;
      std::free(name);
    }
    return entry->second;
  }

  std::mutex mutex_;
  std::ofstream file_;
  std::unordered_map<std::string, std::string> names_;
};

// Never destroyed: CUPTI's thread may outlive the statics.
Log& timeline() {
  static Log& log = *new Log;
  return log;
}

bool succeeded(CUptiResult result, const char* call) {
  if (result == CUPTI_SUCCESS) return true;
  const char* reason = "an unknown error";
  cuptiGetResultString(result, &reason);
  timeline().write("error", 0, 0, std::string(call) + " failed with " + reason);
  return false;
}

const char* direction(uint8_t kind) {
  if (kind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD) return "copy from the host";
  return kind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH ? "copy to the host" : "copy on the device";
}

void write_record(const CUpti_Activity* record) {
  if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const auto* kernel = reinterpret_cast<const KernelRecord*>(record);
    timeline().write("kernel", kernel->start, kernel->end,
                     kernel->name != nullptr ? kernel->name : "unnamed");
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    const auto* copy = reinterpret_cast<const CopyRecord*>(record);
    timeline().write("copy", copy->start, copy->end, direction(copy->copyKind));
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    const auto* fill = reinterpret_cast<const CUpti_ActivityMemset4*>(record);
    timeline().write("fill", fill->start, fill->end, "memset");
  }
}

void CUPTIAPI give_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
  *buffer = static_cast<uint8_t*>(std::calloc(kBufferBytes, 1));  // aligned to the 8 bytes that records need
  *bytes = *buffer != nullptr ? kBufferBytes : 0;
  *most_records = 0;  // as many as fit
}

void CUPTIAPI read_buffer(CUcontext context, uint32_t stream, uint8_t* buffer, size_t /*bytes*/,
                          size_t filled) {
  CUpti_Activity* record = nullptr;
  while (filled > 0 && cuptiActivityGetNextRecord(buffer, filled, &record) == CUPTI_SUCCESS)
    write_record(record);
  std::free(buffer);
  size_t dropped = 0;
  if (cuptiActivityGetNumDroppedRecords(context, stream, &dropped) == CUPTI_SUCCESS && dropped > 0) {
    timeline().write("error", 0, 0, "CUPTI dropped " + std::to_string(dropped) + " records");
  }
}

// Registered after the CUDA runtime's own exit handlers, so it runs before them.
void finish() {
  succeeded(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED), "cuptiActivityFlushAll");
  timeline().flush();
}

void start() {
  if (std::atexit(finish) != 0) timeline().write("error", 0, 0, "atexit failed");
  if (!succeeded(cuptiActivityRegisterCallbacks(give_buffer, read_buffer), "cuptiActivityRegisterCallbacks"))
    return;
  for (const CUpti_ActivityKind kind :
       {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET}) {
    succeeded(cuptiActivityEnable(kind), "cuptiActivityEnable");
  }
}

// An update lasts until the next begins, so the ends of ranges are not needed.
int NVTX_API push_range(const char* name) {
  if (name != nullptr && std::string_view(name) == upcast::kernels::kUpdateRange) {
    static std::once_flag started;
    std::call_once(started, start);
    uint64_t now = 0;
    succeeded(cuptiGetTimestamp(&now), "cuptiGetTimestamp");
    timeline().write("update", now, now, "");
  }
  return NVTX_NO_PUSH_POP_TRACKING;
}

}  // namespace

// Called by each library that has a copy of NVTX. The entries that stay unset do nothing.
// NOLINTNEXTLINE(readability-identifier-naming): the name that NVTX looks for
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  if (callbacks == nullptr || callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size) == 0)
    return 0;
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push_range);
  return 1;
}
