// Spreads work over a thread pool that belongs to someone else.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <thread>

namespace jax_prune::cpu {

struct Workers {
  int64_t count = 1;
  std::function<void(std::function<void()>)> schedule;

  // Calls `work(item)` for each item. The caller may be one of the pool's threads, and the others
  // may all be busy. So it takes items too, and waits for the items, not for the workers.
  void for_each(int64_t items, const std::function<void(int64_t)>& work) const {
    struct Progress {
      std::atomic<int64_t> taken = 0, done = 0;
      std::atomic_flag failed;
      std::exception_ptr error;
    };
    const auto progress = std::make_shared<Progress>();
    // A worker that starts late finds no item, and so never touches `work`.
    const auto take_items = [progress, items, &work] {
      for (int64_t item; (item = progress->taken++) < items; ++progress->done) {
        try {
          work(item);
        } catch (...) {
          if (!progress->failed.test_and_set()) progress->error = std::current_exception();
        }
      }
    };
    for (int64_t helper = 1; helper < std::min(count, items); ++helper) schedule(take_items);
    take_items();
    while (progress->done < items) std::this_thread::yield();
    if (progress->error) std::rethrow_exception(progress->error);
  }

  // Calls `work(begin, end)` for ranges of `size` items.
  void for_each_range(int64_t items, int64_t size,
                      const std::function<void(int64_t, int64_t)>& work) const {
    for_each((items + size - 1) / size,
             [&](int64_t range) { work(range * size, std::min((range + 1) * size, items)); });
  }
};

}  // namespace jax_prune::cpu
