#include "src/formats/tensor_source.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <algorithm>

#include "src/support/error.h"

namespace upcast {
namespace {

constexpr std::pair<std::string_view, at::ScalarType> kDtypes[] = {
    {"BOOL", at::kBool},
    {"U8", at::kByte},
    {"I8", at::kChar},
    {"U16", at::kUInt16},
    {"I16", at::kShort},
    {"U32", at::kUInt32},
    {"I32", at::kInt},
    {"U64", at::kUInt64},
    {"I64", at::kLong},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F32", at::kFloat},
    {"F64", at::kDouble},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
};

}  // namespace

int64_t TensorInfo::elements() const {
  return c10::multiply_integers(shape);
}

int64_t TensorInfo::bytes() const {
  return elements() * static_cast<int64_t>(c10::elementSize(dtype));
}

TensorInfo parse_tensor_info(const std::string& name, const Json& entry, std::string_view source) {
  if (!entry.is_object() || !entry.contains("dtype") || !entry.contains("shape")) {
    throw InputError("{}: tensor {} needs a dtype and a shape; found {}", source, brief(name), brief(entry));
  }
  const Json& spelling = entry["dtype"];
  const auto dtype = spelling.is_string() ? parse_dtype(spelling.get<std::string>()) : std::nullopt;
  if (!dtype) {
    throw InputError("{}: tensor {} has the dtype {}, which Upcast cannot read", source, brief(name),
                     brief(spelling));
  }
  // Small enough that no size in bytes, and no sum of a few, can overflow.
  constexpr int64_t kMaxElements = int64_t{1} << 48;
  constexpr size_t kMaxDimensions = 16;
  TensorInfo info{name, *dtype};
  const Json& shape = entry["shape"];
  bool valid = shape.is_array() && shape.size() <= kMaxDimensions;
  for (int64_t room = kMaxElements; const Json& size : shape) {
    valid = valid && size.is_number_integer() && size.get<int64_t>() >= 0 && size.get<int64_t>() <= room;
    if (!valid) break;
    info.shape.push_back(size.get<int64_t>());
    room /= std::max<int64_t>(info.shape.back(), 1);
  }
  if (!valid)
    throw InputError("{}: tensor {} has the impossible shape {}", source, brief(name), brief(shape));
  return info;
}

const TensorInfo* TensorSource::find(std::string_view name) const {
  const std::vector<TensorInfo>& all = tensors();
  const auto found = std::ranges::lower_bound(all, name, {}, &TensorInfo::name);
  return found != all.end() && found->name == name ? &*found : nullptr;
}

const TensorInfo& TensorSource::info(std::string_view name) const {
  const TensorInfo* found = find(name);
  if (found == nullptr) throw InputError("{} has no tensor named {}", location(), name);
  return *found;
}

void TensorSource::read(std::string_view name, int64_t offset, std::span<std::byte> out) const {
  const TensorInfo& tensor = info(name);
  if (offset < 0 || offset + std::ssize(out) > tensor.bytes()) {
    throw std::out_of_range(fmt::format("bytes {} to {} were asked of {}, which has {}", offset,
                                        offset + std::ssize(out), name, tensor.bytes()));
  }
  if (!out.empty()) read_range(&tensor - tensors().data(), offset, out);
}

at::Tensor TensorSource::read(std::string_view name) const {
  const TensorInfo& tensor = info(name);
  at::Tensor values = at::empty(tensor.shape, tensor.dtype);
  read(name, 0, tensor_bytes(values));
  return values;
}

NamedTensors TensorSource::read_group(std::string_view prefix) const {
  NamedTensors group;
  for (const TensorInfo& tensor : tensors()) {
    if (tensor.name.starts_with(prefix)) group[tensor.name.substr(prefix.size())] = read(tensor.name);
  }
  return group;
}

std::string_view dtype_name(at::ScalarType dtype) {
  for (const auto& [name, candidate] : kDtypes) {
    if (candidate == dtype) return name;
  }
  throw std::logic_error(fmt::format("{} cannot be stored", c10::toString(dtype)));
}

std::optional<at::ScalarType> parse_dtype(std::string_view name) {
  for (const auto& [candidate, dtype] : kDtypes) {
    if (candidate == name) return dtype;
  }
  return std::nullopt;
}

std::span<std::byte> tensor_bytes(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous(), "expected a contiguous tensor on the host");
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

}  // namespace upcast
