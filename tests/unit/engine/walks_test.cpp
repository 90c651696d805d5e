// Whole tiny models on the engine: the tables, the readout and the objectives against autograd, and several
// adapter sets on one base.
#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include "src/engine/engine.h"
#include "src/objective/sft.h"
#include "tests/unit/base/model_files.h"
#include "tests/unit/model/support/autograd.h"

namespace upcast::testing {
namespace {

using ::testing::IsEmpty;

constexpr int64_t kRows = 40;

// An objective whose weights are known only after forward, as a preference loss's are: the mean over the
// examples of the square of each one's summed values.
class SquaredSums : public Objective {
 public:
  std::vector<std::string> sum_names() const override { return {"values"}; }
  double denominator(const BatchCounts& counts) const override {
    return static_cast<double>(counts.examples);
  }

  at::Tensor add(const MicroBatch& batch, const ReadoutValues& readout, const WholeBatch& /*whole*/,
                 const DeviceSums& sums) const override {
    const at::Tensor& example = batch.supervised_rows.examples;
    const at::Tensor totals =
        at::zeros({example.max().item<int64_t>() + 1, 1}).index_add(0, example, readout.values);
    sums.at(kLoss).add_(totals.square().sum(at::kDouble));
    sums.at("values").add_(totals.sum(at::kDouble));
    return 2 * totals.index_select(0, example);
  }

  Metrics metrics(const Sums& sums, const BatchCounts& counts, bool /*evaluates*/) const override {
    return {{"mean_sum", sums.at("values") / denominator(counts)}};
  }
};

Json tiny(const char* type, const Json& more = Json::object()) {
  Json config = {{"model_type", type},
                 {"vocab_size", kRows},
                 {"hidden_size", 16},
                 {"num_hidden_layers", 2},
                 {"num_attention_heads", 2}};
  config.update(more);
  return config;
}

Json llama(bool tied, int64_t rows = kRows) {
  return tiny("llama", {{"intermediate_size", 24}, {"tie_word_embeddings", tied}, {"vocab_size", rows}});
}

AdapterConfig lora_on(std::vector<std::string> modules) {
  return {.r = 3, .target_modules = {.names = std::move(modules)}, .lora_alpha = 3};
}

Config on_the_cpu() {
  Config config;
  config.parallel.device = DeviceChoice::cpu;
  config.precision.compute = ComputeChoice::fp32;
  return config;
}

class Walks : public WithModelFiles {
 protected:
  // A model with its base loaded, and a batch of two rounds, the first of two micro-batches.
  struct Loaded {
    Loaded(const Platform& platform, const BaseSource& source, std::span<const AdapterRequest> adapters,
           bool recompute = false, int64_t sharing_tokens = 0)
        : model(source, Storage::automatic, adapters),
          plan{.micro_batch_tokens = 100, .recompute = recompute, .sharing_tokens = sharing_tokens},
          walker(platform, model, plan),
          engine(walker) {
      for (size_t set = 0; set < adapters.size(); ++set) randomise(model.adapter(set).parameters);
      const auto last = static_cast<int32_t>(model.spec().vocabulary - 1);
      const std::vector<int32_t> ids = {3, 9, 4, last, 5, 17, 3, 8, 21};
      const std::vector<int32_t> labels = {-100, -100, 4, last, 5, -100, 3, 8, 21};
      const auto example = [&](int64_t index, size_t length) {
        return ExampleView{index, std::span(ids).first(length), std::span(labels).first(length)};
      };
      const Packer packer(model.spec(), at::kCPU);
      batch = {.rounds = {{packer.pack(std::array{example(0, 9), example(1, 4)}),
                           packer.pack(std::array{example(2, 5)})},
                          {packer.pack(std::array{example(3, 7)})}},
               .counts = {.examples = 4, .tokens = 25, .supervised = 15}};
    }

    Task task(size_t set, const Objective& objective, Mode mode) const {
      return {.batch = &batch,
              .adapter = &model.adapter(set),
              .objective = &objective,
              .mode = mode,
              .dropout_key = 5};
    }

    Model model;
    MemoryPlan plan;
    Walker walker;
    Engine engine;
    PackedBatch batch;
  };

  BaseSource random_model(const Json& config) {
    const Model sizes(BaseSource::without_files(config), Storage::automatic, no_adapter(),
                      {config.at("vocab_size")});
    NamedTensors tensors;
    for (const Weight& weight : sizes.layout().weights())
      tensors[weight.request.name] =
          normal(weight.request.shape, tensors.size()) * (weight.rows == 1 ? 1 : 0.3);
    return model(tensors, config);
  }

  std::vector<std::string> wrong_gradients(const BaseSource& source, const AdapterRequest& adapter,
                                           const Objective& objective, bool recompute) {
    platform_.kernels = &kernels::cpu_kernels();
    Loaded loaded(platform_, source, {&adapter, 1}, recompute);
    loaded.engine.run(std::array{loaded.task(0, objective, Mode::training)}, {});

    Parameters& parameters = loaded.model.adapter().parameters;
    track(parameters);
    platform_.kernels = &differentiable_kernels();
    TaskOutputs outputs{.sums = {objective.sum_names()}};
    outputs.sums.names.emplace_back(kLoss);
    outputs.sums.values = at::zeros({std::ssize(outputs.sums.names)}, at::kDouble);
    const Task forward = loaded.task(0, objective, Mode::evaluation);
    Driver(platform_, loaded.model, loaded.walker.mesh, loaded.walker.base, loaded.plan)
        .run({&forward, 1}, {&outputs, 1}, {});
    (outputs.sums.at(kLoss) / forward.denominator()).backward();

    GradientComparison comparison;
    comparison.add(parameters);
    return comparison.differences();
  }

  Platform platform_{lone_job(), on_the_cpu()};
  std::unique_ptr<Objective> sft_ = make_sft(at::kCPU, {});
  SquaredSums squared_;
};

TEST_F(Walks, TablesReadoutsAndObjectivesAgreeWithAutograd) {
  AdapterConfig tied_lora = lora_on({"embed_tokens", "lm_head"});
  tied_lora.ensure_weight_tying = true;
  tied_lora.lora_dropout = 0.2;
  AdapterConfig dora = lora_on({"embed_tokens", "lm_head"});
  dora.use_dora = true;
  const AdapterConfig copies{.target_modules = {}, .modules_to_save = {"embed_tokens", "lm_head", "norm"}};
  const Json gemma2 = tiny("gemma2", {{"intermediate_size", 24},
                                      {"num_key_value_heads", 1},
                                      {"head_dim", 8},
                                      {"final_logit_softcapping", 3}});
  const Json t5 = tiny("t5", {{"d_kv", 8}, {"d_ff", 24}});
  const Json opt =
      tiny("opt", {{"ffn_dim", 24}, {"word_embed_proj_dim", 8}, {"max_position_embeddings", 16}});
  const std::vector<std::tuple<const char*, Json, AdapterRequest>> cases = {
      {"a frozen head", llama(true), {lora_on({"q_proj"}), {kRows}}},
      {"a frozen head with a soft-cap", gemma2, {lora_on({"down_proj"}), {kRows}}},
      {"a trained head with a soft-cap", gemma2, {lora_on({"lm_head"}), {kRows}}},
      {"LoRA on tied tables", llama(true), {tied_lora, {kRows}}},
      {"DoRA on both tables", llama(false), {dora, {kRows}}},
      {"copies of both tables", llama(false), {copies, {kRows}}},
      {"trainable rows", llama(true), {no_adapter(), {kRows, {3, 21}}}},
      {"an encoder and position biases", t5, {lora_on({"k", "relative_attention_bias"}), {kRows}}},
      {"projections and learned positions",
       opt,
       {lora_on({"project_in", "project_out", "embed_positions"}), {kRows}}},
  };
  for (const auto& [name, config, adapter] : cases) {
    const BaseSource source = random_model(config);
    EXPECT_THAT(wrong_gradients(source, adapter, *sft_, /*recompute=*/false), IsEmpty()) << name;
    EXPECT_THAT(wrong_gradients(source, adapter, squared_, /*recompute=*/true), IsEmpty())
        << name << ", weighted";
  }
}

TEST_F(Walks, AdapterSetsThatShareAWalkGetTheResultsThatTheyGetAlone) {
  constexpr int64_t kSlicedRows = 5000;
  const BaseSource source = random_model(llama(/*tied=*/false, kSlicedRows));
  AdapterConfig last_layer = lora_on({"v_proj"});
  last_layer.layers_to_transform = {1};
  const std::vector<AdapterRequest> adapters = {
      {no_adapter(), {kSlicedRows}},
      {last_layer, {kSlicedRows}},
      {{.type = AdapterType::loha, .r = 2}, {kSlicedRows}},
      {{.target_modules = {}, .modules_to_save = {"embed_tokens", "lm_head", "mlp"}}, {kSlicedRows}}};
  const auto task_of = [&](const Loaded& loaded, size_t set, size_t request) {
    return loaded.task(set, request == 2 ? squared_ : *sft_,
                       request == 0 ? Mode::evaluation : Mode::training);
  };

  Loaded shared(platform_, source, adapters, /*recompute=*/true);
  std::vector<Task> tasks;
  tasks.reserve(adapters.size());
  for (size_t i = 0; i < adapters.size(); ++i) tasks.push_back(task_of(shared, i, i));
  const WalkResult together = shared.engine.run(tasks, {});
  ASSERT_EQ(shared.model.readout(shared.model.adapter()).units().size(), 2);
  EXPECT_EQ(visits_of(shared.model, tasks).size(),
            visits_of(shared.model, std::array{task_of(shared, 3, 3)}).size() + 1);

  std::set<double> losses;
  for (size_t i = 0; i < adapters.size(); ++i) {
    Loaded alone(platform_, source, {&adapters[i], 1});
    const TaskResult own = alone.engine.run(std::array{task_of(alone, 0, i)}, {}).tasks.front();
    EXPECT_EQ(together.tasks[i].loss, own.loss) << i;
    EXPECT_EQ(together.tasks[i].metrics, own.metrics) << i;
    EXPECT_EQ(together.tasks[i].gradient_norm, own.gradient_norm) << i;
    EXPECT_TRUE(
        shared.model.adapter(i).parameters.gradients().equal(alone.model.adapter().parameters.gradients()))
        << i;
    losses.insert(own.loss);
  }
  EXPECT_EQ(losses.size(), adapters.size());
  EXPECT_GT(find_metric(together.tasks[2].metrics, "mean_sum"), 0);
}

TEST_F(Walks, SmallBatchesShareTheirFrozenProductsBitForBit) {
  static int products = 0;
  kernels::Kernels counting = kernels::cpu_kernels();
  counting.frozen_product = [](kernels::Context& context, const at::Tensor& x, auto... rest) {
    ++products;
    return kernels::cpu_kernels().frozen_product(context, x, rest...);
  };
  platform_.kernels = &counting;
  const BaseSource source = random_model(llama(/*tied=*/true));
  AdapterConfig dropping = lora_on({"k_proj", "v_proj", "up_proj"});
  dropping.lora_dropout = 0.25;
  const std::vector<AdapterRequest> adapters = {
      {lora_on({"q_proj", "down_proj"}), {kRows}}, {dropping, {kRows}}, {lora_on({"q_proj"}), {kRows}}};

  std::vector<int> counts;
  std::deque<Loaded> runs;
  for (const int64_t sharing_tokens : {0, 13}) {
    Loaded& loaded = runs.emplace_back(platform_, source, adapters, /*recompute=*/true, sharing_tokens);
    loaded.model.adapter(2).parameters.values().fill_(INFINITY);
    std::vector<Task> tasks;
    tasks.reserve(adapters.size());
    for (size_t set = 0; set < adapters.size(); ++set)
      tasks.push_back(loaded.task(set, *sft_, Mode::training));
    products = 0;
    EXPECT_FALSE(loaded.engine.run(tasks, {}).tasks[2].gradients_finite);
    counts.push_back(products);
  }
  EXPECT_LT(2 * counts[1], counts[0]);
  for (const size_t set : {0, 1}) {
    EXPECT_TRUE(runs[0].model.adapter(set).parameters.gradients().equal(
        runs[1].model.adapter(set).parameters.gradients()));
  }
}

TEST_F(Walks, OneSetsOverflowLeavesTheOthersFinite) {
  const AdapterRequest adapter{lora_on({"q_proj"}), {kRows}};
  Loaded loaded(platform_, random_model(llama(/*tied=*/true)), std::array{adapter, adapter});
  std::array tasks = {loaded.task(0, *sft_, Mode::training), loaded.task(1, *sft_, Mode::training)};
  tasks[0].loss_scale = std::numeric_limits<double>::infinity();
  const WalkResult result = loaded.engine.run(tasks, {});
  EXPECT_FALSE(result.tasks[0].gradients_finite);
  EXPECT_TRUE(result.tasks[1].gradients_finite);
  EXPECT_THROW(loaded.engine.run(std::array{tasks[1], tasks[0], tasks[1]}, {}), c10::Error);
}

}  // namespace
}  // namespace upcast::testing
