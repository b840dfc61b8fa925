// Turns text into tokens and back. It stands in for the model's own tokenizer, with which it nearly
// always agrees: it merges bytes by rank, but does not first split the text into words.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>
#include <string_view>
#include <unordered_map>
#include <vector>

class Vocabulary {
 public:
  // `text` has every token in turn, and must outlive the vocabulary.
  Vocabulary(std::span<const char> text, std::span<const std::int64_t> ends) {
    std::int64_t begin = 0;
    for (const std::int64_t end : ends) {
      pieces_.emplace_back(text.data() + begin, end - begin);
      // If two tokens have the same text, the earlier is a raw byte and the later is the usual one.
      tokens_[pieces_.back()] = std::ssize(pieces_) - 1;
      begin = end;
    }
  }

  // A model may have more logits than tokens.
  [[nodiscard]] std::string_view decode(std::int64_t token) const {
    return token < std::ssize(pieces_) ? pieces_[token] : "";
  }

  // Adds the tokens of `text` to `tokens`.
  void encode(std::string_view text, std::vector<std::int64_t>& tokens) const {
    std::vector<std::string_view> parts;
    for (std::size_t i = 0; i < text.size(); ++i) parts.push_back(text.substr(i, 1));
    while (merge_best_pair(parts)) {
    }
    for (const std::string_view part : parts) {
      const auto found = tokens_.find(part);
      if (found == tokens_.end()) throw std::runtime_error("the prompt has a byte with no token");
      tokens.push_back(found->second);
    }
  }

 private:
  // Joins the two neighbours that make the earliest token. Returns whether any made one.
  bool merge_best_pair(std::vector<std::string_view>& parts) const {
    auto best = tokens_.end();
    std::size_t place = 0;
    for (std::size_t i = 1; i < parts.size(); ++i) {
      const auto found = tokens_.find({parts[i - 1].data(), parts[i - 1].size() + parts[i].size()});
      if (found != tokens_.end() && (best == tokens_.end() || found->second < best->second)) {
        best = found;
        place = i;
      }
    }
    if (best == tokens_.end()) return false;
    parts[place - 1] = {parts[place - 1].data(), best->first.size()};
    parts.erase(parts.begin() + static_cast<std::ptrdiff_t>(place));
    return true;
  }

  std::vector<std::string_view> pieces_;
  std::unordered_map<std::string_view, std::int64_t> tokens_;
};
