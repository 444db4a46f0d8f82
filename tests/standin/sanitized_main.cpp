// Usage: PROGRAM KERNEL BLOCKS THREADS HAS_BARRIERS FILE...
// Each file is one tensor, in a heap block of exactly its size. The first is written back.
#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>

int main(int count, char** words) {
    std::map<std::string, char*> tensors;
    void* arguments[10] = {};
    for (int i = 5; i < count; ++i) {
        char*& memory = tensors[words[i]];
        const auto size = std::filesystem::file_size(words[i]);
        if (!memory && !posix_memalign((void**)&memory, 256, size)) std::ifstream(words[i]).read(memory, size);
        arguments[i - 5] = memory;
    }
    launch((Kernel)dlsym(RTLD_DEFAULT, words[1]), 0, atoi(words[2]), atoi(words[3]), arguments, atoi(words[4]));
    const auto size = std::filesystem::file_size(words[5]);
    std::ofstream(words[5]).write((char*)arguments[0], size);
}
