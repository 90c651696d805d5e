// The storage formats.
#include <array>

#include "src/base/codecs/codec.h"

namespace upcast {

// Each class is defined in the format's own file.
constexpr std::array kScaledCodecs = {
    &codec_instance<class Fp8Codec>,  &codec_instance<class Nf4Codec>,   &codec_instance<class Mxfp4Codec>,
    &codec_instance<class Int4Codec>, &codec_instance<class Nvfp4Codec>,
};

const std::vector<const ScaledCodec*>& scaled_codecs() {
  static const auto codecs = [] {
    std::vector<const ScaledCodec*> list;
    list.reserve(kScaledCodecs.size());
    for (const auto instance : kScaledCodecs) list.push_back(&instance());
    return list;
  }();
  return codecs;
}

const std::vector<const Codec*>& all_codecs() {
  static const auto codecs = [] {
    std::vector<const Codec*> list = {&plain_codec()};
    list.insert(list.end(), scaled_codecs().begin(), scaled_codecs().end());
    return list;
  }();
  return codecs;
}

}  // namespace upcast
