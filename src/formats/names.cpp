#include "formats/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/strings.h"

namespace pergola {
namespace {

// The length of "-00001-of-00003".
constexpr size_t part_suffix_length = 15;

std::string_view without_extension(std::string_view name) { return name.substr(0, name.rfind('.')); }

// 0 if the name has no part number.
int part_count(std::string_view stem) {
  if (stem.size() < part_suffix_length) return 0;
  std::string suffix(stem.substr(stem.size() - part_suffix_length));
  std::ranges::replace_if(suffix, [](char letter) { return letter >= '0' && letter <= '9'; }, '0');
  return suffix == "-00000-of-00000" ? std::stoi(std::string(stem.substr(stem.size() - 5))) : 0;
}

}  // namespace

std::string folder_tensor_stem(const TensorSpec& spec, std::string_view prefix) {
  const std::string name = spec.role == TensorRole::decay ? spec.scope + "linear_attn.A_log" : spec.name();
  return spec.role == TensorRole::head || name.starts_with("mtp.") ? name : std::string(prefix) + name;
}

const char* folder_tensor_suffix(const TensorSpec& spec) {
  return spec.role == TensorRole::decay || spec.role == TensorRole::step_bias ? "" : ".weight";
}

std::string gguf_tensor_name(const TensorSpec& spec, bool is_llama) {
  static const std::map<std::string_view, std::string_view> names = {
      {"embed_tokens", "token_embd"},
      {"norm", "output_norm"},
      {"lm_head", "output"},
      {"input_layernorm", "attn_norm"},
      {"post_attention_layernorm", "post_attention_norm"},
      {"self_attn.q_proj", "attn_q"},
      {"self_attn.k_proj", "attn_k"},
      {"self_attn.v_proj", "attn_v"},
      {"self_attn.o_proj", "attn_output"},
      {"self_attn.q_norm", "attn_q_norm"},
      {"self_attn.k_norm", "attn_k_norm"},
      {"linear_attn.in_proj_qkv", "attn_qkv"},
      {"linear_attn.in_proj_z", "attn_gate"},
      {"linear_attn.in_proj_a", "ssm_alpha"},
      {"linear_attn.in_proj_b", "ssm_beta"},
      {"linear_attn.conv1d", "ssm_conv1d"},
      {"linear_attn.decay", "ssm_a"},
      {"linear_attn.dt_bias", "ssm_dt.bias"},
      {"linear_attn.norm", "ssm_norm"},
      {"linear_attn.out_proj", "ssm_out"},
      {"mlp.gate_proj", "ffn_gate"},
      {"mlp.up_proj", "ffn_up"},
      {"mlp.down_proj", "ffn_down"},
      {"mlp.gate", "ffn_gate_inp"},
      {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
      {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
      {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
      {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
      {"mlp.experts.gate_proj", "ffn_gate_exps"},
      {"mlp.experts.up_proj", "ffn_up_exps"},
      {"mlp.experts.down_proj", "ffn_down_exps"},
      {"mtp.fc", "nextn.eh_proj"},
      {"mtp.pre_fc_norm_embedding", "nextn.enorm"},
      {"mtp.pre_fc_norm_hidden", "nextn.hnorm"},
      {"mtp.norm", "nextn.shared_head_norm"},
  };
  std::string name = spec.layer < 0 ? "" : "blk." + std::to_string(spec.layer) + ".";
  name += is_llama && spec.leaf == "post_attention_layernorm" ? "ffn_norm" : names.at(spec.leaf);
  return name + folder_tensor_suffix(spec);
}

std::vector<std::string> split_file_parts(const std::string& name) {
  const std::string_view stem = without_extension(name);
  const int count = part_count(stem);
  if (count == 0) return {name};
  std::vector<std::string> parts;
  for (int part = 1; part <= count; ++part) {
    parts.push_back(fmt::format("{}-{:05}-of-{:05}{}", stem.substr(0, stem.size() - part_suffix_length), part, count,
                                name.substr(stem.size())));
  }
  return parts;
}

std::string model_file_stem(const std::string& name) {
  std::string_view stem = std::string_view(name).substr(name.rfind('/') + 1);
  if (lower_case(stem).ends_with(".gguf")) stem = without_extension(stem);
  if (part_count(stem) > 0) stem.remove_suffix(part_suffix_length);
  return std::string(stem);
}

bool is_gguf_model_name(const std::string& name) {
  const std::string stem = lower_case(model_file_stem(name));
  return lower_case(name).ends_with(".gguf") && stem.find("mmproj") == std::string::npos && !stem.starts_with("mtp-") &&
         !stem.starts_with("imatrix") && !stem.ends_with("imatrix") && split_file_parts(name)[0] == name;
}

std::string_view codebook_name(Codebook codebook) {
  if (codebook == Codebook::three_instruction) return "3inst";
  return codebook == Codebook::mcg ? "mcg" : "mul1";
}

std::string describe_exl3(double bits_per_weight, Codebook codebook) {
  std::string rate = fmt::format("{:.2f}", bits_per_weight);
  if (rate.ends_with('0')) rate.pop_back();
  return fmt::format("EXL3 {} bpw {}", rate, codebook_name(codebook));
}

}  // namespace pergola
