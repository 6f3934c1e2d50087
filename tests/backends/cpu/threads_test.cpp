// Runs inside a program that uses OpenMP itself.
#include <omp.h>

#include "backends/cpu/team_account.h"
#include "sweep.h"

namespace regraft::test {
namespace {

TEST(TeamAccount, RestsATeamThatKeepsLosingTimeAndTriesItAgain) {
  using std::chrono::microseconds;
  cpu::TeamAccount account;
  cpu::TeamAccount::Clock::time_point now;
  const auto run_op = [&](microseconds wait) {
    const auto start = std::exchange(now, now + microseconds(50) + wait);
    account.record(microseconds(100), start, now);
    return account.pays(now);
  };
  const microseconds time_slice(8000);
  for (int i = 0; i < 10000; ++i) ASSERT_TRUE(run_op(i % 1000 == 0 ? time_slice : microseconds(2)));
  for (int i = 0; i < 3; ++i) ASSERT_TRUE(run_op(time_slice));
  EXPECT_FALSE(run_op(time_slice));
  now += std::chrono::seconds(1);
  EXPECT_TRUE(run_op(microseconds(200)));
  EXPECT_FALSE(run_op(time_slice));
}

/// Convolutions of each method with their gradients, and a product. The numbers are whole, so all sums are exact.
class OpenMp : public ::testing::TestWithParam<int> {
 protected:
  OpenMp() {
    Draw draw(0);
    const Tensor x = graph_.input("x", {4, 16, 24, 24});
    Tensors results{ops::matmul(ops::reshape(x, {192, 192}), ops::reshape(x, {192, 192}))};
    for (const Shape& kernel : {Shape{16, 16, 5, 5}, {24, 16, 3, 3}, {7, 16, 1, 1}, {16, 1, 5, 5}, {12, 4, 3, 3}}) {
      const Tensor weights = graph_.constant(draw.integers(kernel, 3));
      results.push_back(ops::conv(x, weights, {}, 16 / kernel[1]));
      for (const Tensor gradient : graph_.gradients({results.back()}, {x, weights})) results.push_back(gradient);
    }
    function_ = graph_.compile({results.begin(), results.end()}, {x});
    image_ = draw.integers({4, 16, 24, 24}, 3);
    set_threads(1);
    expected_ = run();
    set_threads(GetParam());
  }

  ~OpenMp() override {
    set_threads(threads_);
    omp_set_max_active_levels(levels_);
  }

  std::vector<Array> run() const { return (*function_)({image_}); }

  void expect_right() const {
    const std::vector<Array> results = run();
    for (size_t i = 0; i < results.size(); ++i)
      EXPECT_TRUE(results[i].to_doubles() == expected_[i].to_doubles()) << "result " << i;
  }

 private:
  int threads_ = get_threads();
  int levels_ = omp_get_max_active_levels();
  Graph graph_;
  std::optional<Function> function_;
  Array image_;
  std::vector<Array> expected_;
};

TEST_P(OpenMp, RunsInsideAParallelRegion) {
  expect_right();
  for (const int levels : {1, 2}) {
    omp_set_max_active_levels(levels);
    for (const int callers : {1, 3}) {
#pragma omp parallel num_threads(callers)
      expect_right();
    }
  }
  EXPECT_EQ(get_threads(), GetParam());
}

TEST_P(OpenMp, RunsWhereNoRegionMayBeParallel) {
  omp_set_max_active_levels(0);
  expect_right();
}

TEST_P(OpenMp, LeavesTheCallersSettingsAlone) {
  const int own = omp_get_max_threads();
  omp_set_num_threads(7);
  omp_set_dynamic(1);
  expect_right();
  EXPECT_EQ(omp_get_max_threads(), 7);
  EXPECT_TRUE(omp_get_dynamic());
  omp_set_dynamic(0);
  omp_set_num_threads(own);
}

INSTANTIATE_TEST_SUITE_P(, OpenMp, ::testing::Values(1, 2, 5, 16, 64), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace regraft::test
