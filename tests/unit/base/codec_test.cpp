// The contract of a codec, checked for every format of every registered one.
#include "src/base/codecs/codec.h"

#include <ATen/ops/zeros.h>

#include "tests/unit/base/model_files.h"

namespace upcast::testing {
namespace {

// Several blocks each way in every format, and more than one group of nested scales.
constexpr int64_t kRows = 256;
constexpr int64_t kCols = 384;
constexpr const char* kName = "layer.weight";

std::vector<NamedFormat> formats_where(bool (*wanted)(const WeightFormat&)) {
  std::vector<NamedFormat> formats;
  for (const Codec* codec : all_codecs()) {
    for (const NamedFormat& entry : codec->traits.formats) {
      if (wanted(entry.format)) formats.push_back(entry);
    }
  }
  return formats;
}

kernels::Matrix encode(const WeightFormat& format, const at::Tensor& values) {
  if (!format.has_scales()) return kernels::Matrix::dense(values.to(format.dtype));
  return quantise(format, values.size(0), values.size(1),
                  [&](int64_t first, int64_t count) { return values.narrow(0, first, count); });
}

class EveryFormat : public WithModelFiles, public ::testing::WithParamInterface<NamedFormat> {
 protected:
  // A model folder that holds `matrices` as `weight`.
  BaseSource write(const StoredWeight& weight, const std::vector<kernels::Matrix>& matrices) {
    make_folders(root_ / "written");
    write_file(root_ / "written" / "config.json", "{}");
    ModelWeightsWriter writer(root_ / "written", weight.tensors());
    for (int64_t index = 0; index < std::ssize(matrices); ++index)
      format_.codec().write(writer, weight, index * kRows * kCols, matrices[index]);
    writer.finish();
    if (format_.has_scales()) {
      const Json config = format_.scaled_codec().write_config(
          weight, SafetensorsFile(root_ / "written" / "model.safetensors"), at::kBFloat16);
      write_file(root_ / "written" / "config.json", Json({{"quantization_config", config}}).dump());
    }
    return BaseSource::from_folder(root_ / "written");
  }

  void expect_round_trip(const std::vector<int64_t>& shape) {
    const StoredWeight planned = format_.codec().plan(kName, shape, format_, at::kBFloat16);
    std::vector<kernels::Matrix> matrices(planned.matrices());
    for (size_t index = 0; index < matrices.size(); ++index)
      matrices[index] = encode(planned.format, normal({kRows, kCols}, index));
    const BaseSource source = write(planned, matrices);

    ASSERT_TRUE(source.contains(kName));
    EXPECT_FALSE(source.contains("other.weight"));
    const StoredWeight found = source.describe(kName);
    EXPECT_EQ(found.name, kName);
    EXPECT_EQ(found.shape, shape);
    EXPECT_TRUE(found.format == planned.format);
    EXPECT_EQ(found.tensors().size(), source.tensors().tensors().size());
    const BaseLayout layout(source, Storage::automatic);
    for (int64_t index = 0; index < std::ssize(matrices); ++index) {
      const at::Tensor values = decode(matrices[index]);
      EXPECT_TRUE(decode(read_matrix(source.tensors(), found, index)).equal(values));
      EXPECT_TRUE(layout.read({kName, shape, WeightRole::projection, false, shape.size() == 3 ? index : -1})
                      .equal(values));
    }
  }

  const WeightFormat format_ = GetParam().format;
  const at::Tensor values_ = normal({kRows, kCols}, 1);
};

class EveryScaledFormat : public EveryFormat {
 protected:
  const ScaledCodec& codec_ = format_.scaled_codec();
};

// Those that a merge can write for any base. The others are written only as the base had them, which
// tests/parity/test_four_bit.py checks against their own libraries.
class EveryOfferedFormat : public EveryFormat {};
class EveryOfferedScaledFormat : public EveryScaledFormat {};

bool is_offered(const WeightFormat& format) {
  return !format.codec().traits.keeps_scales;
}

TEST_P(EveryFormat, IsFoundByItsNameAndByItsMatrix) {
  EXPECT_EQ(format_.name(), GetParam().name);
  EXPECT_TRUE(WeightFormat::named(GetParam().name) == format_);
  EXPECT_TRUE(WeightFormat::of(new_matrix(format_, kRows, kCols)) == format_);
}

TEST_P(EveryFormat, AViewFillsItsSizeWithAlignedTensorsThatDoNotOverlap) {
  constexpr int64_t kOffset = 256;
  const PackedSizes sizes(format_, kRows, kCols);
  const at::Tensor bytes = at::zeros({kOffset + sizes.total}, at::kByte);
  const kernels::Matrix matrix = view_matrix(format_, kRows, kCols, bytes, kOffset);
  EXPECT_EQ(matrix.scales.defined(), format_.has_scales());
  EXPECT_EQ(static_cast<int64_t>(matrix.data.nbytes()), sizes.data);
  int64_t end = kOffset;
  for (const at::Tensor& tensor : {matrix.data, matrix.scales, matrix.nested}) {
    if (!tensor.defined()) continue;
    const int64_t start = tensor_bytes(tensor).data() - tensor_bytes(bytes).data();
    EXPECT_EQ(start, divide_up(end, 16) * 16);
    end = start + static_cast<int64_t>(tensor.nbytes());
  }
  EXPECT_EQ(end, bytes.numel());
  EXPECT_THROW(view_matrix(format_, kRows, kCols, bytes, kOffset + 16), c10::Error);
}

TEST_P(EveryOfferedFormat, AMatrixIsReadAsItWasWritten) {
  expect_round_trip({kRows, kCols});
}

TEST_P(EveryOfferedFormat, FusedExpertsAreReadAsTheyWereWritten) {
  expect_round_trip({3, kRows, kCols});
}

// The bound is above the error of any 4-bit format on normal values.
TEST_P(EveryScaledFormat, QuantisingKeepsTheValuesAndZeros) {
  EXPECT_LT(relative_error(decode(encode(format_, values_)), values_), 0.15);
  EXPECT_TRUE(decode(encode(format_, values_.mul(0))).equal(values_.mul(0)));
}

TEST_P(EveryScaledFormat, TheGridOfAMergeIsWhatTheKernelDecodes) {
  const kernels::Matrix matrix = encode(format_, values_);
  const Grid grid(format_);
  const std::vector<float> scales = block_scales(matrix);
  std::vector<Grid::Code> codes(kRows * kCols);
  load_codes(matrix, 0, codes);
  const at::Tensor on_grid = at::zeros({kRows, kCols});
  auto* out = on_grid.data_ptr<float>();
  Blocks(format_, kRows, kCols)
      .for_runs_between(0, kRows * kCols, [&](int64_t block, int64_t begin, int64_t end) {
        for (int64_t n = begin; n < end; ++n) out[n] = grid.value(codes[n]) * scales.at(block);
      });
  EXPECT_TRUE(on_grid.equal(decode(matrix)));

  const WeightFormat other = codec_.with_fp32_scales(format_);
  ASSERT_TRUE(same_codes(format_, other));
  EXPECT_TRUE(decode(with_same_codes(matrix, other)).equal(on_grid));
}

TEST_P(EveryScaledFormat, AScaleGrowsOnlyWhereItIsAskedTo) {
  const kernels::Matrix start = encode(format_, values_);
  const std::vector<float> before = block_scales(start);
  const auto grown = [&](const std::vector<float>& wanted) {
    const kernels::Matrix out = new_matrix(format_, kRows, kCols);
    codec_.grow_scales(out, start, wanted, [](int64_t) { return true; }, {});
    return block_scales(out);
  };
  std::vector<float> wanted(before.size());
  EXPECT_EQ(grown(wanted), before);
  wanted[1] = 20;
  const std::vector<float> after = grown(wanted);
  // A format that would rather clamp rounds its scale to nearest, and NVFP4's has three bits.
  EXPECT_GE(after[1] * Grid(format_).largest() * (1 + (codec_.traits.keeps_scales ? 1.0 / 16 : 1e-6)), 20);
  EXPECT_EQ(after.back(), before.back());
}

TEST_P(EveryOfferedScaledFormat, ItsConfigIsReadAsItWasWritten) {
  const StoredWeight planned = codec_.plan(kName, {kRows, kCols}, format_, at::kBFloat16);
  const BaseSource source = write(planned, {encode(format_, values_)});
  EXPECT_EQ(source.quantisation().method, codec_.scheme(planned).method);
  ASSERT_EQ(source.quantisation().formats.size(), 1U);
  EXPECT_TRUE(source.quantisation().formats.front() == format_);
  const StoredWeight found = source.describe(kName);
  EXPECT_TRUE(codec_.scheme(found) == codec_.scheme(planned));

  const Json& config = source.config().at("quantization_config");
  EXPECT_EQ(config.at(codec_.skip_keys(config).at(0)), Json::array());
  const PythonDecoder decoder = codec_.python_decoder(std::array{&found}, source.quantisation(), false);
  EXPECT_THAT(decoder.code, ::testing::HasSubstr("weights["));
  EXPECT_EQ(decoder.difference, "");
}

std::string case_name(const ::testing::TestParamInfo<NamedFormat>& info) {
  return std::string(info.param.name);
}

INSTANTIATE_TEST_SUITE_P(Codecs, EveryFormat,
                         ::testing::ValuesIn(formats_where([](const WeightFormat&) { return true; })),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Codecs, EveryScaledFormat,
                         ::testing::ValuesIn(formats_where([](const WeightFormat& format) {
                           return format.has_scales();
                         })),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Codecs, EveryOfferedFormat, ::testing::ValuesIn(formats_where(is_offered)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Codecs, EveryOfferedScaledFormat,
                         ::testing::ValuesIn(formats_where([](const WeightFormat& format) {
                           return format.has_scales() && is_offered(format);
                         })),
                         case_name);

TEST(Registry, NoTwoCodecsShareAnEncoding) {
  for (const Codec* codec : all_codecs()) {
    for (const NamedFormat& entry : codec->traits.formats)
      EXPECT_EQ(&entry.format.codec(), codec) << entry.name;
  }
}

}  // namespace
}  // namespace upcast::testing
