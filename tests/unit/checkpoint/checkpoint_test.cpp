// Every test runs on all ranks, except those of OneRank and ManyRanks.
#include <ATen/ops/arange.h>
#include <sys/wait.h>
#include <unistd.h>

#include <random>
#include <thread>

#include "dist/together.h"
#include "src/checkpoint/checkpoint_writer.h"
#include "src/checkpoint/manifest.h"
#include "src/formats/hdf5.h"
#include "src/support/hash.h"
#include "src/support/log.h"
#include "tests/unit/scratch.h"

namespace upcast {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using Kind = CheckpointChoice::Kind;

dist::Job& job() {
  static dist::Job instance;
  return instance;
}

NamedTensors values_at(int64_t step) {
  const at::Tensor values = at::arange(3000, at::kFloat).add(step);
  return {{"adapter/a", values.view({30, 100})},
          {"adapter/half", values.slice(0, 0, 700).to(at::kBFloat16)},
          {"adapter/none", values.slice(0, 0, 0)},
          {"adapter/scalar", values[1]},
          {"exp_avg/codes", values.remainder(251).to(at::kByte)},
          {"exp_avg_sq/split", values.slice(0, 0, 512).view({2, 256})},
          {"reference_logps/kept", values.view({1500, 2})},
          {"tokenizer/empty", values.slice(0, 0, 0).to(at::kByte)},
          {"tokenizer/words", values.repeat({2}).remainder(241).to(at::kByte)}};
}

std::vector<SavedTensor> tensors_at(int64_t step) {
  std::vector<SavedTensor> tensors;
  for (const auto& [name, whole] : values_at(step)) tensors.push_back({name, whole});
  // One is split as a sharded optimizer's moments are. One of three ranks has none of it.
  const int64_t first = 256 * (2 * job().rank() / job().size());
  const int64_t end = 256 * (2 * (job().rank() + 1) / job().size());
  SavedTensor& split = *std::ranges::find(tensors, "exp_avg_sq/split", &SavedTensor::name);
  split.part = {{2, 256}, first};
  split.data = split.data.view(-1).slice(0, first, end);
  return tensors;
}

void expect_step(const std::unique_ptr<Checkpoint>& checkpoint, int64_t step) {
  ASSERT_NE(checkpoint, nullptr);
  EXPECT_EQ(checkpoint->state().step, step);
  for (const auto& [name, whole] : values_at(step)) EXPECT_TRUE(checkpoint->read(name).equal(whole)) << name;
}

void save_steps(const fs::path& output, const std::vector<CheckpointState>& states,
                std::optional<int64_t> keep = {}) {
  const OutputLease lease(job(), output);
  CheckpointWriter writer(job(), lease, keep);
  for (const CheckpointState& state : states) {
    writer.save(state, tensors_at(state.step));
    writer.poll();
  }
  writer.wait();
}

class Checkpoints : public testing::Test {
 protected:
  void TearDown() override { job().barrier(); }

  std::unique_ptr<Checkpoint> open(const CheckpointChoice& from = {},
                                   OnDamage on_damage = OnDamage::fall_back) const {
    return open_checkpoint(job(), output, from, on_damage);
  }

  std::vector<int64_t> steps() const {
    std::vector<int64_t> all;
    for (const auto& listed : list_checkpoints(output)) all.push_back(listed.step);
    return all;
  }

  // An empty result removes the file.
  void edit(int64_t step, const std::string& name, const std::function<void(std::string&)>& change) const {
    job().barrier();
    dist::on_rank_zero(job(), [&] {
      const fs::path file = checkpoint_folder(output, step) / name;
      std::string bytes = fs::exists(file) ? contents_of(file) : "";
      change(bytes);
      fs::remove(file);
      if (!bytes.empty()) write_file(file, bytes);
      return "";
    });
  }

  ScratchFolder scratch;
  fs::path output = job().broadcast((scratch / "run").string());
};

using OneRank = Checkpoints;
using ManyRanks = Checkpoints;

TEST_F(Checkpoints, EverythingComesBackExactly) {
  EXPECT_EQ(open(), nullptr);
  const CheckpointState state{
      5, 0.1 + 0.2, {{"train.seed", 0}}, {{"data.train", "ab"}}, {{"scale", 1e12 / 3}}};
  save_steps(output, {state});
  const auto checkpoint = open();
  expect_step(checkpoint, 5);
  EXPECT_EQ(checkpoint->ranks(), job().size());
  EXPECT_EQ(checkpoint->state().eval_loss, state.eval_loss);
  EXPECT_EQ(checkpoint->state().trainer, state.trainer);
  EXPECT_EQ(checkpoint->state().fingerprints, state.fingerprints);
  EXPECT_EQ(checkpoint->read_group("adapter/").size(), 4);
}

TEST_F(Checkpoints, WhatEveryRankNeedsIsInMemoryOnceItIsOpen) {
  save_steps(output, {{1}});
  const auto checkpoint = open();
  job().barrier();
  dist::on_rank_zero(job(), [&] {
    for (const auto& file : fs::directory_iterator(checkpoint->folder())) fs::resize_file(file, 0);
    return "";
  });
  for (const char* name : {"reference_logps/kept", "tokenizer/words"})
    EXPECT_TRUE(checkpoint->read(name).equal(values_at(1)[name])) << name;
  float value = 0;
  checkpoint->read("reference_logps/kept", 2000 * sizeof value, std::as_writable_bytes(std::span(&value, 1)));
  EXPECT_EQ(value, 2001);
}

TEST_F(Checkpoints, TensorsMayChangeOnceSaveReturns) {
  const OutputLease lease(job(), output);
  CheckpointWriter writer(job(), lease, 1);
  const std::vector<SavedTensor> tensors = tensors_at(1);
  writer.save({1}, tensors);
  for (const SavedTensor& tensor : tensors) tensor.data.zero_();
  while (job().broadcast(steps().empty() ? "not yet" : "") == "not yet") {
    std::this_thread::sleep_for(5ms);
    writer.poll();
  }
  writer.wait();
  expect_step(open(), 1);
}

TEST_F(Checkpoints, TheNewestAndTheBestAreKept) {
  std::vector<CheckpointState> states = {{1, 3.0}, {2, 1.0}, {3}, {4, 1.0}, {5, NAN}, {6, 2.0}, {6, 2.5}};
  for (CheckpointState& state : states)
    state.trainer["best_evaluation"]["step"] = std::min<int64_t>(state.step, 2);
  save_steps(output, states, 2);
  EXPECT_THAT(steps(), ElementsAre(2, 5, 6));
  EXPECT_EQ(open()->state().eval_loss, 2.5);
  expect_step(open({Kind::best}), 2);
  expect_step(open({Kind::step, 5}), 5);
  expect_step(open({Kind::path, 0, checkpoint_folder(output, 2)}), 2);
  EXPECT_THAT(refusal([&] { open({Kind::step, 3}); }), HasSubstr("It has steps 2, 5, 6"));
  EXPECT_EQ(std::distance(fs::directory_iterator(checkpoints_folder(output)), {}), 3);
}

TEST_F(Checkpoints, OnlyTheLatestFallsBackFromDamage) {
  save_steps(output, {{1}, {2}});
  std::mt19937 random(0);
  std::vector<std::function<void(std::string&)>> damages = {[](std::string& bytes) { bytes.clear(); },
                                                            [](std::string& bytes) { bytes.pop_back(); }};
  damages.resize(12, [&](std::string& bytes) { bytes[random() % bytes.size()] ^= 1 << (random() % 8); });
  for (const std::string& name : {std::string(kManifestFile), rank_file_name(job().size() - 1)}) {
    const std::string intact = contents_of(checkpoint_folder(output, 2) / name);
    for (const auto& damage : damages) {
      edit(2, name, damage);
      expect_step(open(), 1);
      EXPECT_THAT(refusal([&] { open({}, OnDamage::fail); }), HasSubstr(name));
      EXPECT_THAT(refusal([&] { open({Kind::step, 2}); }), HasSubstr("damaged"));
      edit(2, name, [&](std::string& bytes) { bytes = intact; });
    }
  }
  expect_step(open(), 2);
  for (const int64_t step : {1, 2}) edit(step, rank_file_name(0), damages[1]);
  EXPECT_THAT(refusal([&] { open(); }), AllOf(HasSubstr("will not start again"), HasSubstr("is truncated")));
}

TEST_F(Checkpoints, ALaterFormatIsNotTakenForDamage) {
  save_steps(output, {{1}, {2}});
  edit(2, kManifestFile, [](std::string& text) {
    text[text.find('2')] = '3';
    text.resize(text.rfind("  \"checksum\""));
    text += fmt::format("  \"checksum\": \"{}\"\n}}\n", hash_hex(text));
  });
  EXPECT_THAT(refusal([&] { open(); }), HasSubstr("format version 3"));
}

TEST_F(Checkpoints, OneWithAFileOfTheUsersIsSetAsideAndNotPruned) {
  save_steps(output, {{1}, {2}});
  edit(1, "notes.txt", [](std::string& text) { text = "mine"; });
  save_steps(output, {{3}}, 1);
  EXPECT_THAT(steps(), ElementsAre(3));
  const std::vector<fs::path> kept(fs::directory_iterator(checkpoints_folder(output) / "set-aside"), {});
  ASSERT_EQ(kept.size(), 1);
  EXPECT_EQ(contents_of(kept[0] / "notes.txt"), "mine");
}

TEST_F(Checkpoints, AFailedWriteOnOneRankKeepsTheEarlierCheckpoint) {
  const OutputLease lease(job(), output);
  CheckpointWriter writer(job(), lease, 1);
  writer.save({1}, tensors_at(1));
  writer.wait();
  std::optional<FileSizeLimit> limit;
  if (job().rank() == job().size() - 1) limit.emplace(1000);
  writer.save({2}, tensors_at(2));
  const std::string message = refusal<SystemError>([&] { writer.wait(); });
  limit.reset();
  EXPECT_THAT(message, AllOf(HasSubstr("step 2 was not saved"), HasSubstr("File too large")));
  expect_step(open(), 1);
  EXPECT_EQ(std::distance(fs::directory_iterator(checkpoints_folder(output)), {}), 1);
}

TEST_F(Checkpoints, ASecondJobIsRefusedUntilTheFirstEnds) {
  {
    const OutputLease first(job(), output);
    EXPECT_THAT(refusal([&] { const OutputLease second(job(), output, {}, 500ms); }),
                HasSubstr("in use by another job"));
    first.check();
  }
  const OutputLease third(job(), output);
}

TEST_F(ManyRanks, SlicesHoldWholeBlocks) {
  save_steps(output, {{1}});
  const Hdf5File file = Hdf5File::open(checkpoint_folder(output, 1) / rank_file_name(1));
  const Hdf5Dataset codes = file.dataset("exp_avg/codes");
  const int64_t offset = codes.integers_attribute("offset").at(0);
  EXPECT_GT(offset, 0);
  EXPECT_EQ(offset % 256, 0);
  EXPECT_EQ(offset + codes.size(), 3000);
  EXPECT_THAT(codes.integers_attribute("global_shape"), ElementsAre(3000));
}

TEST_F(ManyRanks, ReplicasThatDifferAreNotSaved) {
  const OutputLease lease(job(), output);
  CheckpointWriter writer(job(), lease, 1);
  EXPECT_THAT(refusal<SystemError>([&] { writer.save({1}, tensors_at(job().rank() == 2 ? 9 : 1)); }),
              HasSubstr("the replica of rank 2 differs"));
  EXPECT_THAT(steps(), ElementsAre());
}

// Saves until it is killed, every step twice so that replacing is interrupted too. A byte goes to
// `pipe` before each save.
[[noreturn]] void save_for_ever(const fs::path& output, int64_t step, int pipe) {
  const OutputLease lease(job(), output);
  CheckpointWriter writer(job(), lease, 1);
  for (int64_t i = 2 * step + 2; write(pipe, "", 1) == 1; ++i) {
    writer.save({i / 2}, tensors_at(i / 2));
    writer.wait();
  }
  _exit(1);
}

TEST_F(OneRank, AKillAtAnyMomentLeavesACheckpointAndNoLock) {
  std::mt19937 random(0);
  int64_t step = 0;
  for (int round = 0; round < 30; ++round) {
    std::array<int, 2> ends = {};
    ASSERT_EQ(pipe(ends.data()), 0);
    const pid_t child = fork();
    if (child == 0) {
      close(ends[0]);
      save_for_ever(output, step, ends[1]);
    }
    close(ends[1]);
    // The first save sets the pace, and the kill falls within the next two.
    char byte = 0;
    EXPECT_EQ(read(ends[0], &byte, 1), 1);
    const auto start = std::chrono::steady_clock::now();
    EXPECT_EQ(read(ends[0], &byte, 1), 1);
    std::this_thread::sleep_for((std::chrono::steady_clock::now() - start) * (random() % 200) / 100);
    kill(child, SIGKILL);
    int status = 0;
    waitpid(child, &status, 0);
    close(ends[0]);
    ASSERT_EQ(WTERMSIG(status), SIGKILL);
    const auto checkpoint = open({}, OnDamage::fail);
    ASSERT_NE(checkpoint, nullptr);
    ASSERT_GT(checkpoint->state().step, step);
    step = checkpoint->state().step;
    expect_step(checkpoint, step);
  }
}

TEST_F(OneRank, AKillBetweenTwoRenamesLosesNothing) {
  save_steps(output, {{1}});
  fs::rename(checkpoint_folder(output, 1), checkpoint_folder(output, 1).string() + ".replaced-0123");
  expect_step(open(), 1);
}

TEST_F(OneRank, AnotherHostHoldsItsLeaseOnlyWhileItsHeartBeats) {
  const fs::path claim = scratch.write("run/.lease-0", "0 node7 42 1 far\n");
  {
    const std::jthread heart([&](const std::stop_token& stop) {
      for (int count = 1; !stop.stop_requested(); std::this_thread::sleep_for(20ms)) {
        write_file_atomically(claim, fmt::format("{} node7 42 1 far\n", count++));
      }
    });
    EXPECT_THAT(refusal([&] { const OutputLease lease(job(), output, {}, 3s); }),
                HasSubstr("process 42 on node7"));
  }
  const OutputLease lease(job(), output, {}, 200ms);
  EXPECT_FALSE(fs::exists(claim));
}

TEST_F(OneRank, WhatALiveJobIsWritingIsNotSweptAway) {
  const fs::path dead = scratch.write("run/.adapter.partial-0/big", "");
  const WriteLease writer(output / "merged");
  const DraftFolder draft(output / "merged");
  const OutputLease lease(job(), output, {output / "adapter", output / "merged"}, 200ms);
  EXPECT_TRUE(fs::exists(draft.path()));
  EXPECT_FALSE(fs::exists(dead));
}

TEST_F(OneRank, AJobThatLostItsLeaseSavesNothing) {
  const OutputLease lease(job(), output);
  CheckpointWriter writer(job(), lease, 1);
  for (const auto& entry : fs::directory_iterator(output)) {
    if (entry.is_regular_file()) fs::remove(entry.path());
  }
  EXPECT_THAT(refusal<SystemError>([&] { writer.save({1}, tensors_at(1)); }), HasSubstr("no longer holds"));
}

// One launch writes into the working directory, and the next reads with another number of ranks.
TEST(Handover, Writes) {
  dist::on_rank_zero(job(), [] { return std::to_string(fs::remove_all("handover")); });
  save_steps("handover", {{4}});
  EXPECT_TRUE(fs::exists(checkpoint_folder("handover", 4) / rank_file_name(job().rank())));
}

TEST(Handover, Reads) {
  const auto checkpoint = open_checkpoint(job(), "handover", {}, OnDamage::fail);
  expect_step(checkpoint, 4);
  EXPECT_NE(checkpoint->ranks(), job().size());
}

}  // namespace
}  // namespace upcast

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  upcast::set_log_rank(1);  // the tests provoke many warnings
  upcast::dist::Job& job = upcast::job();
  const int status = RUN_ALL_TESTS();
  job.finish();
  return status;
}
