#include <sys/stat.h>

#include <cmath>

#include "src/support/hash.h"
#include "src/support/json.h"
#include "src/support/log.h"
#include "src/support/suggest.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

using testing::HasSubstr;

int64_t entries_in(const fs::path& folder) {
  return std::distance(fs::directory_iterator(folder), {});
}

TEST(Hash, IsXxh3AndKeepsTextsApart) {
  EXPECT_EQ(hash_hex(""), "2d06800538d394c2");
  EXPECT_NE(Hasher().add("ab").add("c").hex(), Hasher().add("a").add("bc").hex());
  const ScratchFolder folder;
  const std::string text((4 << 20) + 3, 'x');
  EXPECT_EQ(hash_file(folder.write("big", text)), hash_hex(text));
}

TEST(Text, SizesAndSuggestions) {
  EXPECT_EQ(human_bytes(1023), "1023 B");
  EXPECT_EQ(human_bytes(3 << 19), "1.5 MiB");
  EXPECT_EQ(closest("trian", {"eval", "train"}), "train");
  EXPECT_EQ(closest("Q-Proj", {"k_proj", "q_proj"}), "q_proj");
  EXPECT_EQ(did_you_mean("banana", {"eval", "train"}), "");
}

TEST(Json, ReadsWhatPythonWrites) {
  const Json json =
      parse_json(R"({"z": -Infinity, "a": [{"__float__": "Infinity"}, NaN], "s": "\" NaN"})", "x");
  EXPECT_EQ(json.begin().key(), "z");
  EXPECT_EQ(json["z"], -INFINITY);
  EXPECT_EQ(json["a"][0], INFINITY);
  EXPECT_TRUE(std::isnan(json["a"][1].get<double>()));
  EXPECT_EQ(json["s"], "\" NaN");
  EXPECT_EQ(parse_json(json_text(json), "x")["z"], -INFINITY);
}

TEST(Json, RefusesWithThePlace) {
  EXPECT_THAT(refusal([] { parse_json("{\n\"a\": 1,\n}", "f.json"); }),
              HasSubstr("f.json is not valid JSON: parse error at line 3"));
  EXPECT_THAT(refusal([] { parse_json(R"({"a": 1, "a": 2})", "f"); }), HasSubstr("twice"));
  EXPECT_THAT(refusal([] { parse_json(std::string(100000, '['), "f"); }), HasSubstr("levels deep"));
}

TEST(Files, APipeIsRefusedWithoutWaiting) {
  const ScratchFolder folder;
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(refusal([&] { read_file(folder / "pipe", 10); }), HasSubstr("not a regular file"));
}

TEST(Files, AFailedAtomicWriteKeepsTheOldContents) {
  const ScratchFolder folder;
  const fs::path file = folder.write("file", "old");
  {
    const FileSizeLimit limit(4);
    EXPECT_THAT(refusal<SystemError>([&] { write_file_atomically(file, "much longer"); }),
                HasSubstr("File too large"));
  }
  EXPECT_EQ(contents_of(file), "old");
  EXPECT_EQ(entries_in(folder.path()), 1);
}

TEST(Files, WithinFollowsLinksAndWholeNames) {
  const ScratchFolder folder;
  folder.write("model/config.json", "");
  fs::create_directory_symlink(folder / "model", folder / "link");
  EXPECT_TRUE(is_within(folder / "link/new", folder / "model/"));
  EXPECT_FALSE(is_within(folder / "model-merged", folder / "model"));
}

TEST(DraftFolder, AppearsWholeOrNotAtAll) {
  const ScratchFolder folder;
  folder.write("out/marker", "old");
  folder.write("out/stale", "");
  for (const bool commit : {false, true}) {
    {
      DraftFolder draft(folder / "out/");
      write_file(draft.path() / "marker", "new");
      if (commit) draft.commit();
    }
    EXPECT_EQ(contents_of(folder / "out/marker"), commit ? "new" : "old");
    EXPECT_EQ(fs::exists(folder / "out/stale"), !commit);
    EXPECT_EQ(entries_in(folder.path()), 1);
  }
}

TEST(SetAside, NeverTakesTheNameOfAnotherFile) {
  const ScratchFolder folder;
  for (const char* text : {"first", "second"}) set_aside(folder.write("config.yaml", text), "kept");
  EXPECT_EQ(contents_of(folder / "config-kept.yaml"), "first");
  EXPECT_EQ(contents_of(folder / "config-kept-2.yaml"), "second");
  folder.write("model.v2/weights", "");
  EXPECT_EQ(set_aside(folder / "model.v2", "step-1"), folder / "model.v2-step-1");
}

}  // namespace
}  // namespace upcast
