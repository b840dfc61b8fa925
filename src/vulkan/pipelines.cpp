#include "vulkan/pipelines.h"

#include <span>
#include <stdexcept>

namespace needlefish::vulkan {
namespace {

// The build writes these arrays.
using std::uint32_t;
#include <spirv/add_parts.inc>
#include <spirv/few_rows.inc>
#include <spirv/few_rows_dot.inc>
#include <spirv/few_rows_int8.inc>
#include <spirv/prepare.inc>
#include <spirv/tiled.inc>
#include <spirv/tiled_dot.inc>
#include <spirv/tiled_int8.inc>
#ifdef NEEDLEFISH_VULKAN_MATRICES
#include <spirv/matrix.inc>
#endif

std::span<const std::uint32_t> spirv_of(Shader shader) {
  // clang-format off
  switch (shader) {
    case Shader::kPrepare:     return prepare;
    case Shader::kAddParts:    return add_parts;
    case Shader::kFewRows:     return few_rows;
    case Shader::kFewRowsInt8: return few_rows_int8;
    case Shader::kFewRowsDot:  return few_rows_dot;
    case Shader::kTiled:       return tiled;
    case Shader::kTiledInt8:   return tiled_int8;
    case Shader::kTiledDot:    return tiled_dot;
    case Shader::kMatrix:
#ifdef NEEDLEFISH_VULKAN_MATRICES
      return matrix;
#endif
      break;
  }
  // clang-format on
  throw std::logic_error("vulkan: this build lacks a shader that was chosen");
}

}  // namespace

Pipelines::Pipelines(const Device& device) : driver(device) {
  std::array<VkDescriptorSetLayoutBinding, shader::kBindings> bindings{};
  for (std::uint32_t index = 0; index < bindings.size(); ++index) {
    bindings[index] = {index, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT};
  }
  set_layout =
      driver.create(driver.vkCreateDescriptorSetLayout, driver.vkDestroyDescriptorSetLayout,
                    {.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO,
                     .bindingCount = bindings.size(),
                     .pBindings = bindings.data()},
                    "lay out descriptors");
  const VkPushConstantRange parameters{VK_SHADER_STAGE_COMPUTE_BIT, 0, sizeof(shader::Parameters)};
  layout = driver.create(driver.vkCreatePipelineLayout, driver.vkDestroyPipelineLayout,
                         {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                          .setLayoutCount = 1,
                          .pSetLayouts = &set_layout.get(),
                          .pushConstantRangeCount = 1,
                          .pPushConstantRanges = &parameters},
                         "lay out pipelines");
}

VkPipeline Pipelines::get(const Variant& variant) {
  std::unique_lock lock(mutex_);
  if (const auto found = compiled_.find(variant); found != compiled_.end())
    return found->second.get();
  // Compiling is slow, so other threads go on meanwhile. If two compile one variant, the first
  // stays.
  lock.unlock();
  Owned<VkPipeline> pipeline = compile(variant);
  lock.lock();
  return compiled_.try_emplace(variant, std::move(pipeline)).first->second.get();
}

Owned<VkPipeline> Pipelines::compile(const Variant& variant) const {
  const std::span spirv = spirv_of(variant.shader);
  const auto module = driver.create(driver.vkCreateShaderModule, driver.vkDestroyShaderModule,
                                    {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                     .codeSize = spirv.size_bytes(),
                                     .pCode = spirv.data()},
                                    "load a shader");
  std::array<VkSpecializationMapEntry, shader::kConstants> entries{};
  for (std::uint32_t id = 0; id < entries.size(); ++id) entries[id] = {id, 4 * id, 4};
  const VkSpecializationInfo constants{entries.size(), entries.data(), sizeof variant.constants,
                                       variant.constants.data()};
  VkComputePipelineCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = module.get(),
                .pName = "main",
                .pSpecializationInfo = &constants},
      .layout = layout.get()};
  // That shader's SPIR-V is of version 1.5, so its subgroups have the size that the device reports.
  if (variant.shader == Shader::kMatrix) {
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  }
  VkPipeline pipeline = VK_NULL_HANDLE;
  check(
      driver.vkCreateComputePipelines(driver.device, VK_NULL_HANDLE, 1, &info, nullptr, &pipeline),
      "compile a shader");
  return {driver.device, pipeline, driver.vkDestroyPipeline};
}

}  // namespace needlefish::vulkan
