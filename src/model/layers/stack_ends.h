// The stages before and after a stack's blocks.
#pragma once

#include "src/model/tables/table.h"

namespace upcast {

// Looks tokens up in one slice of their table, any but the last.
std::unique_ptr<Stage> make_slice_lookup(const PerSet<const Table*>& tokens, size_t slice);

// Finishes the lookup, and makes the first block's input: scaled, projected, and with positions. Its weights
// join the builder's unit, which must be that of the last slice.
std::unique_ptr<Stage> make_stack_input(Builder& builder, const StackSpec& stack,
                                        const PerSet<const Table*>& tokens);

// Turns the encoder's last hidden state into the shared tensor kEncoderOutput.
std::unique_ptr<Stage> make_encoder_output(Builder& builder, const StackSpec& stack);

// Leaves the readout's input in `hidden`: the supervised tokens only, in the activation dtype.
std::unique_ptr<Stage> make_decoder_output(Builder& builder, const StackSpec& stack);

}  // namespace upcast
