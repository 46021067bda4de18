#pragma once

#include <string>

#include "cli/options/options.h"
#include "formats/hub.h"
#include "server/generation/loaded_model.h"

// The groups of options that several commands share. Each target must outlive `options`.
namespace pergola {

// MODEL and -md. They hold what the user typed until `locate_model` has run.
void declare_model_options(Options& options, server::ModelSettings& model);
// Devices, memory and speculation, with the flags of llama-server that have no part here.
void declare_engine_options(Options& options, EngineOptions& engine);
// The template, and defaults for samplers and thinking.
void declare_reply_options(Options& options, server::ModelSettings& model);

// As parse_devices, but llama-server writes CUDA0 for cuda:0, and "none" for the CPU alone.
std::vector<DeviceChoice> parse_any_devices(const std::string& text);

// Accepts a flag of llama-server's that changes nothing here, and logs `reason` if there is one.
void declare_ignored(Options& options, std::string_view names, std::string value_name, std::string reason = "");

// From the environment, with a progress bar on standard error.
HubOptions terminal_hub_options();
// Replaces the names of the model and its draft file with their places on this machine, downloading what is missing.
void locate_model(server::ModelSettings& model);

}  // namespace pergola
