// Scratch memory that outlives a call, because faulting in fresh pages can cost more than the call.
#pragma once

#include <memory>
#include <new>
#include <vector>

#if __has_include(<sys/mman.h>)  // Windows has none, and gets no hints about its pages
#include <sys/mman.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#include "layouts.hpp"

namespace turnout {

class Buffer {
  public:
    // Room for `count` values with undefined contents. Earlier results become invalid.
    template <class T = std::byte>
    T* reserve(Index count) {
        const Index bytes = count * sizeof(T);
        if (bytes > capacity_ || !memory_) {
            release();
            const Index alignment = bytes >= kHugePage / 8 ? kHugePage : kLineBytes;
            const Index capacity = round_up(bytes + 1, alignment);
            const auto aligned = std::align_val_t(alignment);
            memory_ = {static_cast<std::byte*>(::operator new(capacity, aligned)), Delete{aligned}};
            capacity_ = capacity;
#ifdef MADV_HUGEPAGE
            if (alignment == kHugePage) madvise(memory_.get(), capacity, MADV_HUGEPAGE);
#endif
        }
#ifdef __SANITIZE_ADDRESS__
        // Let the sanitizer see the end of this request, and not that of a larger, earlier one.
        __asan_unpoison_memory_region(memory_.get(), bytes);
        __asan_poison_memory_region(memory_.get() + bytes, capacity_ - bytes);
#endif
        return reinterpret_cast<T*>(memory_.get());
    }

    // The system may take a large buffer's pages back. If it has not, the next call finds them mapped.
    void offer_back_if_large() {
        if (capacity_ <= kLargestKept) return;
#ifdef MADV_FREE
        if (madvise(memory_.get(), capacity_, MADV_FREE) == 0) return;
#endif
        release();
    }

  private:
    static constexpr Index kHugePage = 2 << 20, kLargestKept = 64 << 20;

    struct Delete {
        std::align_val_t alignment;
        void operator()(std::byte* memory) const { ::operator delete(memory, alignment); }
    };

    void release() {
        memory_.reset();
        capacity_ = 0;
    }

    std::unique_ptr<std::byte, Delete> memory_;
    Index capacity_ = 0;
};

struct Workspace {
    Buffer sorted_pairs, token_sums, pair_results, per_group, per_thread;
    Buffer layer_rows, router_rows, expert_rows;  // a step holds these while its GEMMs use the others

    // Each calling thread has its own, so calls from several threads never meet.
    static Workspace& of_this_thread() {
        thread_local Workspace workspace;
        return workspace;
    }

    void trim() {
        for (Buffer* buffer : {&sorted_pairs, &token_sums, &pair_results, &per_group, &per_thread,
                               &layer_rows, &router_rows, &expert_rows})
            buffer->offer_back_if_large();
    }
};

// Constructs Scratch(Carver&, arguments...) in a buffer of the size that it asks for.
template <class Scratch, class... Arguments>
Scratch carve(Buffer& buffer, const Arguments&... arguments) {
    Carver measure;
    Scratch(measure, arguments...);
    Carver memory{buffer.reserve(measure.used)};
    return Scratch(memory, arguments...);
}

// An empty list that keeps its capacity from call to call, so that a call allocates nothing once one of
// its size has run. There is one for each type and calling thread, and asking again empties it.
template <class T>
std::vector<T>& reused_list() {
    thread_local std::vector<T> list;
    list.clear();
    return list;
}

}  // namespace turnout
