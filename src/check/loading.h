// What the command line asks for, loaded into this process.
#pragma once

#include "check/calls/case.h"
#include "check/options.h"
#include "check/running/device.h"

namespace dlop::impl::check {

// Loads the plugin, after those that it calls.
const DlopLibrary& load_plugin(const Options& options);

// Loads the standard ops, if the library fuses any of them.
void load_fused_ops(const DlopLibrary& library);

// The positions in `forms_of` of the ops that are asked for, and whose formats suit the call that is given.
// Refuses an unknown name, a call that suits no form of an op, and a reference that covers no op.
std::vector<int> chosen_forms(const Options& options, const DlopLibrary& library);

// Its name; with its formats if it has several forms, as "transpose(csr)".
std::string label_of(const Op& form);

// Fails if there is no such device.
Device& open_device(const std::string& name);

}  // namespace dlop::impl::check
