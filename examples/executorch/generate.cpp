// Generates the likeliest text from a file that `needlefish export` wrote:
//
//   generate MODEL.pte PROMPT [NEW_TOKENS]
//
// Nothing here names needlefish: linking its delegate is all that an application does.
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <string>

#include "vocabulary.h"

namespace {

using executorch::aten::ScalarType;
using executorch::extension::from_blob;
using executorch::extension::Module;
using executorch::runtime::EValue;

std::vector<EValue> call(Module& model, const std::string& method,
                         const std::vector<EValue>& inputs = {}) {
  auto outputs = model.execute(method, inputs);
  if (!outputs.ok()) {
    throw std::runtime_error(method + " failed with ExecuTorch's error " +
                             std::to_string(static_cast<int>(outputs.error())));
  }
  return std::move(*outputs);
}

template <typename Element>
std::span<const Element> elements(const std::vector<EValue>& outputs) {
  const auto& tensor = outputs.front().toTensor();
  return {tensor.const_data_ptr<Element>(), static_cast<std::size_t>(tensor.numel())};
}

// Gives the model tokens from position `start` on, and returns the likeliest one to follow them.
std::int64_t predict(Module& model, std::span<std::int64_t> tokens, std::int64_t start) {
  const auto input =
      from_blob(tokens.data(), {1, static_cast<int>(tokens.size())}, ScalarType::Long);
  const auto position = from_blob(&start, {1}, ScalarType::Long);
  const auto logits = elements<float>(call(model, "forward", {*input, *position}));
  return std::ranges::max_element(logits) - logits.begin();
}

void generate(const std::string& path, std::string_view prompt, std::int64_t most_new_tokens) {
  Module model(path, Module::LoadMode::Mmap);  // The delegate then reads the weights in place.
  const Vocabulary vocabulary(elements<char>(call(model, "get_token_text")),
                              elements<std::int64_t>(call(model, "get_token_ends")));
  const auto prefix = elements<std::int64_t>(call(model, "get_prompt_prefix"));
  const auto suffix = elements<std::int64_t>(call(model, "get_prompt_suffix"));
  const std::int64_t context = call(model, "get_max_context_len").front().toInt();
  const std::int64_t most_at_once = call(model, "get_max_seq_len").front().toInt();
  const std::vector<EValue> ends = call(model, "get_eos_ids");

  std::vector<std::int64_t> tokens(prefix.begin(), prefix.end());
  vocabulary.encode(prompt, tokens);
  tokens.insert(tokens.end(), suffix.begin(), suffix.end());
  const std::int64_t length = std::ssize(tokens);
  if (length == 0 || length > context) {
    throw std::runtime_error("the prompt must have from 1 to " + std::to_string(context) +
                             " tokens, got " + std::to_string(length));
  }
  std::int64_t next = 0;
  for (std::int64_t start = 0; start < length; start += most_at_once) {
    next = predict(model, std::span(tokens).subspan(start, std::min(most_at_once, length - start)),
                   start);
  }

  const auto began = std::chrono::steady_clock::now();
  std::int64_t count = 0;
  while (std::ranges::count(ends, next, &EValue::toInt) == 0) {
    std::cout << vocabulary.decode(next) << std::flush;
    if (count + 1 >= most_new_tokens || length + count == context) break;
    next = predict(model, {&next, 1}, length + count++);
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - began;
  std::cout << '\n';
  std::cerr << length << " tokens of prompt, then " << count << " steps at "
            << static_cast<double>(count) / time.count() << " a second\n";
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3 && count != 4) {
    std::cerr << "Usage: generate MODEL.pte PROMPT [NEW_TOKENS]\n";
    return 2;
  }
  try {
    generate(arguments[1], arguments[2], count == 4 ? std::stoll(arguments[3]) : 128);
  } catch (const std::exception& error) {
    std::cerr << "generate: " << error.what() << '\n';
    return 1;
  }
}
