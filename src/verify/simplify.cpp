// Simplifying a graph only if it still computes the same.
#include "regraft/diff.h"
#include "regraft/inspect.h"
#include "regraft/message.h"

namespace regraft {
namespace {

/// Simplifies a copy, so that a refusal leaves the graph as it was.
void check_simplified(const Graph& graph, const SimplifyOptions& options) {
  Graph copy;
  for (const auto& [name, output] : copy.graft(graph).outputs()) copy.set_output(name, output);
  simplify_unchecked(copy);
  std::optional<std::string> fault;
  try {
    const Diff result = diff(graph, copy,
                             {.feeds = options.feeds,
                              .rtol = options.rtol,
                              .atol = options.atol,
                              .outputs_only = true,
                              .resizes_feeds = true});
    if (result.first()) fault = to_string(*result.first());
  } catch (const Error& error) {
    fail(error.kind(),
         "the graph was not simplified, as it cannot be checked: {} (verify=False or --no-verify skips the check)",
         error.what());
  }
  if (fault)
    fail("the graph was not simplified, as it would differ at {} (verify=False or --no-verify allows that)", *fault);
}

}  // namespace

int64_t Graph::simplify(const SimplifyOptions& options) {
  if (options.verify) check_simplified(*this, options);
  return simplify_unchecked(*this);
}

}  // namespace regraft
