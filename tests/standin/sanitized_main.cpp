// Usage: PROGRAM KERNEL ACROSS DOWN DEEP THREADS SHARED_BYTES HAS_BARRIERS FILE...
// Each file is one tensor, in a heap block of exactly its size. All are written back.
#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>

int main(int count, char** words) {
    std::map<std::string, char*> tensors;
    void* arguments[10] = {};
    for (int i = 8; i < count; ++i) {
        char*& memory = tensors[words[i]];
        const auto size = std::filesystem::file_size(words[i]);
        if (!memory && !posix_memalign((void**)&memory, 256, size)) std::ifstream(words[i]).read(memory, size);
        arguments[i - 8] = memory;
    }
    const auto number = [&](int i) { return atoi(words[i]); };
    launch((Kernel)dlsym(RTLD_DEFAULT, words[1]), 0, number(2), number(3), number(4), number(5), number(6), number(7), arguments);
    for (const auto& [file, memory] : tensors) {
        const auto size = std::filesystem::file_size(file);
        std::ofstream(file).write(memory, size);
    }
}
