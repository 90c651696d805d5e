#include "src/run/choose_reference.h"

#include "src/adapter/decomposition.h"
#include "src/objective/objectives.h"

namespace upcast {

std::optional<Reference> choose_reference(const Config& config, const ChosenAdapter& chosen,
                                          const Vocabulary& vocabulary) {
  if (!has_reference(config.objective)) return Reference::none;
  // A new adapter changes nothing yet, unless it is decomposed, but new token rows are not in the base.
  const bool had_adapter = chosen.record
                               ? chosen.record->settings.value("adapter.init_from", Json()).is_string()
                               : chosen.tensors.has_value();
  if (!had_adapter && !is_decomposed(config.adapter) && vocabulary.fresh.empty()) return Reference::base;
  if (!chosen.record) return Reference::start;
  const bool is_kept =
      chosen.checkpoint && std::ranges::any_of(chosen.checkpoint->tensors(), [](const TensorInfo& tensor) {
        return tensor.name.starts_with(kReferenceGroup);
      });
  return is_kept ? std::optional(Reference::start) : std::nullopt;
}

std::vector<AdapterRequest> with_reference(const AdapterRequest& adapter, Reference reference) {
  std::vector sets = {adapter};
  if (reference == Reference::base) sets.push_back({no_adapter(), {adapter.vocabulary.rows}});
  if (reference == Reference::start) sets.push_back(adapter);
  sets.back().is_reference = reference != Reference::none;
  return sets;
}

}  // namespace upcast
