// The device that the tests share. These variables say what a run of them is for:
//
//   NEEDLEFISH_VULKAN_VALIDATE   Any value turns on GPU-assisted validation, and a test that it
//                                complains of fails.
//   NEEDLEFISH_EXPECTED_VULKAN   The size of the device's subgroups, and then "+matrices" if it has
//                                cooperative matrices. A run on any other device fails.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "vulkan/own_device.h"
#include "vulkan/queue.h"

namespace needlefish::testing_support {

bool validates();

// What the validation layer has said since this was last called.
std::vector<std::string> take_complaints();

class VulkanTest : public testing::Test {
 protected:
  static vulkan::OwnDevice& device();
  static vulkan::Pipelines& pipelines();
  static vulkan::Queue& queue();
  // A test may lower these, to act as another device.
  static vulkan::DeviceTraits& traits() { return pipelines().driver.traits; }

  void TearDown() override;

 private:
  vulkan::DeviceTraits own_traits_ = traits();
};

}  // namespace needlefish::testing_support
