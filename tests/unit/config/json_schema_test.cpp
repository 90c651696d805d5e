// tests/runs/test_json_schema.py checks configs with a real validator.
#include "src/config/json_schema.h"

#include <cstdlib>
#include <fstream>

#include "src/config/schema.h"
#include "src/support/error.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

TEST(JsonSchema, EveryFieldStatesItsOwnShape) {
  Config config;
  for (const Key& key : schema(config)) {
    const Field& field = key.field;
    EXPECT_FALSE(field.shape.is_null()) << key.name << " needs a shape: see fields::shaped()";
    if (!field.shape.contains("enum")) continue;
    EXPECT_EQ(field.type, fields::choice(field.words, {}, {}).type)
        << key.name << " takes more than its words, so it needs a wider Field::shape (src/config/shapes.h)";
  }
}

TEST(JsonSchema, TheProgramJudgesConfigsAsTheValidatorMust) {
  const ScratchFolder folder;
  std::ifstream lines("tests/unit/config/judged_configs.txt");
  std::string line;
  ASSERT_TRUE(std::getline(lines, line));
  while (std::getline(lines, line)) {
    const fs::path file = folder.write("a.yaml", line.substr(2));
    if (line.starts_with('+')) {
      EXPECT_NO_THROW(load_config(file, {})) << line;
    } else {
      EXPECT_THROW(load_config(file, {}), InputError) << line;
    }
  }
}

// After a change to the schema, run this test with UPCAST_UPDATE_DOCS=1.
TEST(JsonSchema, ThePublishedFileIsCurrent) {
  const fs::path file = fs::path("configs") / kJsonSchemaFile;
  const std::string expected = json_schema_text();
  if (std::getenv("UPCAST_UPDATE_DOCS") != nullptr) write_file(file, expected);
  EXPECT_TRUE(contents_of(file) == expected)
      << "UPCAST_UPDATE_DOCS=1 build/tests/config_test rewrites " << file;
  EXPECT_TRUE(is_json_schema_of_upcast(expected));
}

}  // namespace
}  // namespace upcast
