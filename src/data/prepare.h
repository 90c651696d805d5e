// Finds the model's files and turns the config's data into token stores. One process calls these functions;
// serialize() and deserialize() carry their results to the others, which must see the same cache folder.
//
// Python starts only to reach the Hub or to fill the cache. The faults that it finds in the user's files
// are thrown as InputError.
#pragma once

#include <chrono>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "src/config/config.h"
#include "src/data/token_store.h"
#include "src/support/files.h"

namespace upcast {

struct ModelFolders {
  std::filesystem::path model;
  std::filesystem::path tokenizer;  // may hold no tokenizer: records of input_ids need none

  std::string serialize() const;
  static ModelFolders deserialize(const std::string& text);
};

enum class ModelFiles {
  kConfigOnly,  // config.json, for planning; `tokenizer` is left empty
  kNoWeights,   // config and tokenizer
  kAll,         // config, safetensors and tokenizer
};

// model.tokenizer or, without it, a starting adapter that has a tokenizer, since that adapter may have grown
// the vocabulary. Empty: the model's own.
std::string tokenizer_location(const Config& config);

// Local folders for model.path and tokenizer_location(), downloading those that are Hub ids.
ModelFolders resolve_model(const Config& config, ModelFiles files = ModelFiles::kAll);

// A hash of the vocabulary that model.tokenizer names, which is downloaded if it is a Hub id.
std::string tokenizer_fingerprint(const std::string& location);

// What preparing the data needs to know about the model.
struct ModelFacts {
  bool encoder_decoder = false;
  int64_t embedding_rows = 0;      // on disk, before any growth
  std::optional<int64_t> context;  // the most tokens that it was made for, if it has such a limit
  bool learned_positions = false;  // then `context` also caps a data.max_length that the user sets
};

struct PreparedTokenizer {
  // Exactly the files that belong beside an adapter or a merged model: with the configured tokens, the chat
  // template that was trained, and the stop tokens in generation_config.json. Empty if there is no tokenizer.
  Files files;
  std::string class_hints = "{}";  // JSON: what transformers reads of config.json to choose their class
  // The fields below are set only for a tokenizer built from the config, not for one restored from a
  // checkpoint. If it is the model's own, unchanged, it is loaded to get these figures only when the data has
  // text, or ids beyond the model's embedding rows.
  std::filesystem::path folder;
  // The embedding rows that it needs, which may be fewer or more than the model has. 0 if there is none.
  int64_t size = 0;
  // Ascending: what model.new_tokens or a larger tokenizer added. It holds every id in
  // [embedding_rows, size), and may hold lower ones where the table was padded beyond the old tokenizer.
  std::vector<int64_t> new_token_ids;
  int64_t start_size = 0;  // of the starting adapter's tokenizer; 0 if it has none
  int64_t base_size = 0;   // of the model's own
  int64_t given_size = 0;  // of this one, before model.new_tokens
  // The ids whose token differs from that in the starting adapter's tokenizer or, if there is no such
  // tokenizer, from that in the model's.
  std::vector<int64_t> renumbered_ids;
  // For each token with `like`: the ids of that text, all of them below given_size.
  std::map<int64_t, std::vector<int64_t>> like;
};

struct PreparedData {
  PreparedTokenizer tokenizer;
  std::optional<StoreRef> train;
  std::optional<StoreRef> eval;      // absent without data.eval
  std::string train_files;           // hash_sources(), of what `train` was made from
  std::vector<int64_t> stop_tokens;  // eos_token_id in the exported generation_config.json
  std::string date;                  // YYYY-MM-DD, if the chat template prints the date
  // A classifier's classes, in order: objective.labels, or else those of the data that was asked for.
  std::vector<std::string> labels;
  // The tokenizer's own, where it has them. Set only if objective.scores(), for any DataParts.
  std::optional<int64_t> pad_token;
  std::optional<int64_t> eos_token;

  std::string serialize() const;
  static PreparedData deserialize(const std::string& text);
};

// YYYY-MM-DD, in the local time zone.
std::string local_date(std::time_t time);

// The tokenizer and the chat template's date that a run recorded. Later commands use them instead of the
// tokenizer that the config names and today's date.
struct KeptText {
  std::optional<Files> tokenizer;  // empty, if the run has none
  // If either of these is set, the tokenizer's files are rebuilt instead of being used as they are.
  std::optional<std::filesystem::path> new_template;
  bool rewrite = false;
  std::string date;
};

enum class DataParts { kTrainAndEval, kEvalOnly, kTokenizerOnly };

struct DataRequest {
  DataParts parts = DataParts::kTrainAndEval;
  KeptText kept;
  std::optional<std::chrono::milliseconds> time_limit;  // train.time_limit, for the command that obeys it
};

// Builds what the cache lacks, and checks that each store has a supervised token and no id beyond
// max(embedding_rows, tokenizer.size).
PreparedData find_or_build_data(const Config& config, const ModelFolders& folders, const ModelFacts& facts,
                                const DataRequest& request);

// Sentences on what no one source shows: the balance of the classes, examples beyond the batch, and overlap.
std::vector<std::string> remarks_on_the_whole(const Config& config, const PreparedData& data);

// find_or_build_data(), which also reports each store's counts on stderr, with what was truncated or dropped.
PreparedData prepare_data(const Config& config, const ModelFolders& folders, const ModelFacts& facts,
                          const DataRequest& request);

}  // namespace upcast
