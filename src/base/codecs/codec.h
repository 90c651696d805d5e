// All that Upcast knows about a storage format, but for the kernels that decode it. Each format implements
// this in one file of this folder, and has one line in registry.cpp.
#pragma once

#include <c10/util/SmallVector.h>

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "src/base/codecs/stored_weight.h"

namespace upcast {

class ConfigSection;

struct NamedFormat {
  std::string_view name;  // model.storage and merge.dtype offer it if the config has this word
  WeightFormat format;
};

// A quantization_config's quant_method and, where several codecs share that method, its `format`.
struct ConfigKind {
  std::string_view method;
  std::string_view format;
};

// Python for a format that transformers keeps in quantised layers which PEFT can adapt.
struct PythonLayers {
  std::string_view config;    // makes the object that quantises while loading
  std::string_view skip;      // the name of that object's list of modules to leave alone
  std::string_view argument;  // hands it to from_pretrained
  std::string_view finish;    // makes the layers of `base` compute in `dtype`
};

struct CodecTraits {
  kernels::Encoding encoding;
  std::vector<NamedFormat> formats;  // one for each dtype, with its usual blocks
  std::string_view in_files;         // for a refusal: what holds() looks for. "{}" is the weight's name
  bool always_out_by_in = false;     // even where the layer's own weight is [in, out]
  std::vector<ConfigKind> configs;   // those that read_config() takes
  // Tensors that are stale once a weight leaves the format: ".x" follows its module's name, "_x" its own.
  std::vector<std::string_view> calibration;
  std::optional<PythonLayers> layers;
  std::string_view data_suffix;  // what the tensor of codes may have after the weight's name
  // A merge would rather clamp a value than raise a scale, which rounds its whole block anew.
  bool keeps_scales = false;
};

// The tensors of a kernels::Matrix. Its sizes and its view into a unit follow from them (packed_matrix.h).
struct MatrixTensors {
  struct Tensor {
    at::ScalarType dtype = at::kFloat;
    c10::SmallVector<int64_t, 2> shape;  // empty if the format has no such tensor
  };
  Tensor data;  // byte for byte as in the files, where matrices follow one another
  Tensor scales;
  Tensor nested;
};

class Codec {
 public:
  explicit Codec(CodecTraits facts) : traits(std::move(facts)) {}
  virtual ~Codec() = default;

  const CodecTraits traits;

  // Called for every view of a weight, so it must not allocate.
  virtual MatrixTensors in_memory(const WeightFormat& format, int64_t rows, int64_t cols) const = 0;

  // Whether the files hold weight `name` in this format, under whatever names the format gives its tensors.
  virtual bool holds(const TensorSource& tensors, const std::string& name) const = 0;
  // Of a weight that it holds(). Throws InputError unless the tensors fit together.
  virtual StoredWeight describe(const TensorSource& tensors, const QuantisationConfig& config,
                                const std::string& name) const = 0;
  // How the usual tools store a weight of `format` in a model of `model_dtype`.
  virtual StoredWeight plan(const std::string& name, const std::vector<int64_t>& shape,
                            const WeightFormat& format, at::ScalarType model_dtype) const = 0;
  // Writes a host matrix whose scales follow the weight's rule, at value `first` of the flattened weight.
  virtual void write(ModelWeightsWriter& writer, const StoredWeight& weight, int64_t first,
                     const kernels::Matrix& matrix) const = 0;

  // For an adapter's card: the body of a Python loop that rounds, in place, as loading into `format` does.
  // With scales it gets each `matrix`, at the third indent, and without them each `weight`, at the first.
  virtual std::string python_rounding(const WeightFormat& format) const = 0;
};

// What decides whether transformers and vLLM can hold a projection in a format.
struct ProjectionFacts {
  int64_t out = 0;
  int64_t in = 0;
  bool transposed = false;  // GPT-2's Conv1D
  bool expert = false;
  bool fused = false;      // one matrix of a tensor [experts, out, in]
  bool t5_output = false;  // T5's wo, which transformers never quantises
};

// Weights can share a quantization_config if their schemes are equal.
struct ConfigScheme {
  std::string_view method;  // the quant_method under which transformers finds the weight's scales
  Json settings;
  bool operator==(const ConfigScheme&) const = default;
};

struct PythonDecoder {
  std::string code;
  std::string difference;  // why it does not give the values that trained; empty if it does
};

// A format of codes and scales. The defaults suit one fp32 scale a block.
class ScaledCodec : public Codec {
 public:
  using Codec::Codec;

  // Sets `scales` and `nested` to those of matrix `index` of the weight, on the host.
  virtual void read_scales(const TensorSource& tensors, const StoredWeight& weight, int64_t index,
                           kernels::Matrix& matrix) const = 0;

  // Of one of traits.configs. Refuses, by name, every setting that it cannot decode.
  virtual QuantisationConfig read_config(const ConfigSection& config) const = 0;
  virtual ConfigScheme scheme(const StoredWeight& weight) const = 0;
  // The quantization_config for weights of this one's scheme, merged from `source`. Null if there is none.
  virtual Json write_config(const StoredWeight& weight, const TensorSource& source,
                            at::ScalarType model_dtype) const = 0;
  // The keys under which `config` is to list the modules that are not quantised, the main one first.
  virtual std::vector<std::string> skip_keys(const Json& config) const = 0;

  // Rounds to nearest, with fresh scales, into the host matrix `out`.
  virtual void quantise(const kernels::Matrix& out, const RowReader& read, const ScaleRule& rule) const;
  // A merge rounds to this grid: value n may be any code of Grid(format) times the scale of its block.
  virtual std::vector<float> block_scales(const kernels::Matrix& matrix) const;
  // Gives `out` the scales of `start`, raised so that block b reaches wanted[b] where that is not 0. If
  // raising a scale adds noise, only blocks that are `worth_noise` need grow.
  virtual void grow_scales(const kernels::Matrix& out, const kernels::Matrix& start,
                           std::vector<float> wanted, const std::function<bool(int64_t block)>& worth_noise,
                           const ScaleRule& rule) const;
  // The format with the same codes and block_scales() as its scales, or `format` if there is no such one.
  virtual WeightFormat with_fp32_scales(const WeightFormat& format) const { return format; }

  // Why transformers or vLLM would misread the layer as plan() stores it. Empty if neither does.
  virtual std::string obstacle(const WeightFormat& format, const ProjectionFacts& layer) const = 0;
  // Whether a base that stores the layer in this format has any reader but Upcast.
  virtual bool has_other_reader(const ProjectionFacts& layer) const = 0;
  // For an adapter's card: Python that replaces, in the dict `weights`, the tensors of `stored` by their
  // values in `dtype`. `transposed`: the model has those weights as [in, out].
  virtual PythonDecoder python_decoder(std::span<const StoredWeight* const> stored,
                                       const QuantisationConfig& config, bool transposed) const = 0;
};

const Codec& plain_codec();
// In the registry's order. Where two hold a weight, it is the later one's.
const std::vector<const ScaledCodec*>& scaled_codecs();
// plain_codec(), then those.
const std::vector<const Codec*>& all_codecs();

// The one object of a codec's class. The codec's file instantiates it (implementation.h).
template <class Class>
const ScaledCodec& codec_instance();

}  // namespace upcast
