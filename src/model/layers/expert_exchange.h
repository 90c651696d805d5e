// A layer's experts where a group of ranks divides them: rows go to their experts by all-to-all, and the
// results come back. Every call is collective over StagePass::experts.
#pragma once

#include "src/model/layers/expert_bank.h"

namespace upcast {

// Rows are contiguous and sorted by expert, over all the layer's experts.
class ExpertExchange : public ExpertHost {
 public:
  ExpertExchange(const ExpertBank& bank, int64_t chosen) : bank_(bank), chosen_(chosen) {}

  // It waits for the device once, because the host must know the sizes of an all-to-all.
  at::Tensor forward(const StagePass& pass, const at::Tensor& rows, const at::Tensor& ends) const;
  // `rows` gives forward's again. It is called only if they went in several waves, whose work was not kept.
  at::Tensor backward(const StagePass& pass, const at::Tensor& d_outputs,
                      const std::function<at::Tensor()>& rows) const;

  void serve_forward(const StagePass& pass) const override;
  void serve_backward(const StagePass& pass) const override;

  // Per row that this rank sends, in the worst case of any routing. It excludes the outputs.
  Footprint footprint(const StagePass& pass) const;

 private:
  at::Tensor no_rows(const StagePass& pass) const;

  const ExpertBank& bank_;
  int64_t chosen_;
};

}  // namespace upcast
