// A caching allocator for torch's CPU tensors. See Note [The host's allocator] in allocator.py.

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

namespace {

constexpr size_t kPage = 2 << 20;       // a huge page
constexpr size_t kSmallest = 64 << 10;  // malloc serves smaller tensors well
constexpr size_t kAlignment = 256;
constexpr size_t kSlack = 16;  // cached pages may exceed the peak of use by one part in this many
constexpr size_t kLongestPeriod = 16;  // in steps, between two trims
constexpr size_t kAddressesPerByte = 4;  // of memory; free ranges may be too short for a tensor

// One range of addresses, handed out by best fit. Freed pages stay resident for the next tensor.
class Arena {
 public:
  Arena(char* base, size_t size) : base_(base), size_(size) { add_free(0, size); }

  bool holds(const void* data) const { return data >= base_ && data < base_ + size_; }

  // Null if there is no room, or the system refuses the memory.
  void* take(size_t nbytes) {
    if (nbytes > size_ / kAddressesPerByte) return nullptr;  // more than the host has
    const size_t size = (nbytes + kAlignment - 1) / kAlignment * kAlignment;
    const auto fit = by_size_.lower_bound({size, 0});
    if (fit == by_size_.end()) return nullptr;
    const auto [room, start] = *fit;
    if (!grow_to(start + size)) return nullptr;
    remove_free(start, room);
    if (room > size) add_free(start + size, room - size);
    taken_[start] = size;
    for (size_t at = start / kPage; at * kPage < start + size; ++at) {
      Page& page = pages_[at];
      used_ += page.tensors++ == 0;
      faulted_ += !page.resident;
      resident_ += !page.resident;
      trimmed_in_vain_ |= std::exchange(page.trimmed, false);
      page.resident = page.recent = true;
    }
    peak_ = std::max(peak_, used_);
    const size_t peak = std::max(peak_, last_peak_);
    keep_within(peak + peak / kSlack, /*spare_recent=*/false);
    return base_ + start;
  }

  void give_back(void* data) {
    size_t start = static_cast<char*>(data) - base_;
    size_t size = taken_.extract(start).mapped();
    for (size_t at = start / kPage; at * kPage < start + size; ++at) {
      used_ -= --pages_[at].tensors == 0;
    }
    if (const auto after = by_start_.find(start + size); after != by_start_.end()) {
      size += after->second;
      remove_free(after->first, after->second);
    }
    if (auto before = by_start_.lower_bound(start); before != by_start_.begin()) {
      if (const auto [other, length] = *--before; other + length == start) {
        remove_free(other, length);
        start = other, size += length;
      }
    }
    add_free(start, size);
  }

  // Trims the pages that a whole period did not need. One iteration of a loop may step several
  // optimizers, so the period doubles whenever such a page is needed again.
  void end_step() {
    if (std::exchange(trimmed_in_vain_, false)) period_ = std::min(2 * period_, kLongestPeriod);
    if (++steps_ < period_) return;
    steps_ = 0;
    keep_within(0, /*spare_recent=*/true);
    for (Page& page : pages_) page.recent = false;
    last_peak_ = peak_, peak_ = used_;
  }

  void release() {
    keep_within(0, /*spare_recent=*/false);
    last_peak_ = peak_ = used_;
  }

  void count(size_t* bytes) const {
    bytes[0] = used_ * kPage, bytes[1] = resident_ * kPage, bytes[2] = faulted_ * kPage;
  }

 private:
  struct Page {
    unsigned tensors = 0;
    bool resident = false, recent = false, trimmed = false;
  };

  // A system that does not overcommit accounts for the memory only from here on.
  bool grow_to(size_t end) {
    const size_t have = pages_.size(), need = (end + kPage - 1) / kPage;
    if (need <= have) return true;
    if (mprotect(base_ + have * kPage, (need - have) * kPage, PROT_READ | PROT_WRITE)) return false;
    pages_.resize(need);
    return true;
  }

  void keep_within(size_t pages, bool spare_recent) {
    for (size_t at = pages_.size(); at-- && resident_ > std::max(pages, used_);) {
      Page& page = pages_[at];
      if (page.resident && !page.tensors && !(spare_recent && page.recent)) {
        madvise(base_ + at * kPage, kPage, MADV_DONTNEED);
        page.resident = false, page.trimmed = spare_recent, --resident_;
      }
    }
  }

  void add_free(size_t start, size_t size) {
    by_start_[start] = size;
    by_size_.insert({size, start});
  }

  void remove_free(size_t start, size_t size) {
    by_size_.erase({size, start});
    by_start_.erase(start);
  }

  char* const base_;
  const size_t size_;
  std::map<size_t, size_t> by_start_, taken_;    // sizes of free and of taken ranges
  std::set<std::pair<size_t, size_t>> by_size_;  // the free ranges again
  std::vector<Page> pages_;
  size_t used_ = 0, resident_ = 0, faulted_ = 0, peak_ = 0, last_peak_ = 0;  // in pages
  size_t steps_ = 0, period_ = 1;
  bool trimmed_in_vain_ = false;
};

// Never destroyed, since tensors are freed until the process ends.
Arena* arena = nullptr;
std::mutex& mutex = *new std::mutex;
std::atomic<bool> caching = false;

// Torch's raw interface frees through the current allocator, also what an earlier one gave out.
void free_tensor(void* data) {
  if (!arena->holds(data)) return c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  c10::profiledCPUMemoryReporter().Delete(data);
  const std::lock_guard lock(mutex);
  arena->give_back(data);
  if (!caching) arena->release();
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    void* data = nullptr;
    if (nbytes >= kSmallest && caching) {
      const std::lock_guard lock(mutex);
      data = arena->take(nbytes);
    }
    if (!data) return c10::GetDefaultCPUAllocator()->allocate(nbytes);
    c10::profiledCPUMemoryReporter().New(data, nbytes);
    return {data, data, free_tensor, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_tensor; }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }
};

// A child that kept the cached pages would make its parent copy each one before reusing it.
void after_fork_in_child() {
  caching = false;
  arena->release();
  mutex.unlock();
}

}  // namespace

// False if the program has an allocator of its own, or the addresses cannot be had.
extern "C" bool start_caching(size_t host_memory) {
  const std::lock_guard lock(mutex);
  if (!arena) {
    if (c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return false;
    const size_t capacity = kAddressesPerByte * host_memory;
    // Linux refuses to fork with a reserved range that has ever grown larger than its memory.
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* range = mmap(nullptr, capacity + kPage, PROT_NONE, flags, -1, 0);
    if (range == MAP_FAILED) return false;
    madvise(range, capacity + kPage, MADV_HUGEPAGE);
    char* base = static_cast<char*>(range) + -reinterpret_cast<uintptr_t>(range) % kPage;
    arena = new Arena(base, capacity / kPage * kPage);
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, after_fork_in_child);
    c10::SetCPUAllocator(new Allocator);
  }
  return caching = true;
}

extern "C" void stop_caching() {
  const std::lock_guard lock(mutex);
  caching = false;
  arena->release();
}

extern "C" bool is_caching() { return caching; }

extern "C" void end_step() {
  const std::lock_guard lock(mutex);
  arena->end_step();
}

extern "C" void release() {
  const std::lock_guard lock(mutex);
  arena->release();
}

extern "C" void count(size_t* bytes) {
  const std::lock_guard lock(mutex);
  arena->count(bytes);
}
