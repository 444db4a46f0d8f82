// A libnvidia-ml.so.1 for the real pynvml. Card N is the folder $STANDIN_CARDS/N: it holds one
// file per fact, and in used/ one file per process with the bytes that the process has taken.
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };
typedef long Card;  // the card's number plus one, so that no handle is null

static long long fact(Card card, const char* name) {
    char path[4096];
    long long value = -1;
    snprintf(path, sizeof path, "%s/%ld/%s", getenv("STANDIN_CARDS"), card - 1, name);
    FILE* file = fopen(path, "r");
    if (file) fscanf(file, "%lld", &value), fclose(file);
    return value;
}

static int answer(Card card, const char* name, unsigned* value) {
    return (int)(*value = fact(card, name)) < 0 ? NOT_SUPPORTED : OK;
}

static unsigned processes(Card card, unsigned long long* used) {
    char path[4096];
    unsigned count = 0;
    snprintf(path, sizeof path, "%s/%ld/used", getenv("STANDIN_CARDS"), card - 1);
    DIR* folder = opendir(path);
    for (struct dirent* entry; (entry = readdir(folder));) {
        if (atoi(entry->d_name) <= 0 || kill(atoi(entry->d_name), 0)) continue;
        snprintf(path, sizeof path, "used/%s", entry->d_name);
        *used += fact(card, path), ++count;
    }
    closedir(folder);
    return count;
}

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { return strcpy(text, "0.0"), OK; }

int nvmlDeviceGetCount_v2(unsigned* count) {
    for (*count = 0; fact(*count + 1, "total") > 0;) ++*count;
    return OK;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* id, Card* card) {
    unsigned domain, bus;
    if (sscanf(id, "%x:%x:00.0", &domain, &bus) != 2) return NOT_FOUND;
    return *card = bus - 0xA0 + 1, fact(*card, "total") > 0 ? OK : NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(Card card, unsigned long long memory[3]) {
    if (fact(card, "integrated") > 0) return NOT_SUPPORTED;
    memory[0] = fact(card, "total"), memory[2] = 0;
    processes(card, &memory[2]);
    return memory[1] = memory[0] - memory[2], OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Card card, unsigned* count, void* list) {
    unsigned long long used = 0;
    *count = processes(card, &used);
    // Windows lists its desktop's programs too, and WSL2 none of Windows's.
    if (fact(card, "desktop_programs") > 0) *count += fact(card, "desktop_programs");
    return *count && !list ? INSUFFICIENT_SIZE : OK;
}

int nvmlDeviceGetUtilizationRates(Card card, unsigned rates[2]) { return answer(card, "utilisation", rates); }
int nvmlDeviceGetComputeMode(Card card, unsigned* mode) { return answer(card, "compute_mode", mode); }
int nvmlDeviceGetDriverModel(Card card, unsigned* now, unsigned* pending) { return answer(card, "driver_model", now); }
int nvmlDeviceGetDriverModel_v2(Card card, unsigned* now, unsigned* pending) { return answer(card, "driver_model", now); }

int nvmlDeviceGetMigMode(Card card, unsigned* now, unsigned* pending) { return answer(card, "mig", now); }
int nvmlDeviceGetTemperature(Card card, int sensor, unsigned* c) { return answer(card, "temperature", c); }
int nvmlDeviceGetClockInfo(Card card, int kind, unsigned* mhz) { return answer(card, "clock", mhz); }
int nvmlDeviceGetMaxClockInfo(Card card, int kind, unsigned* mhz) { return answer(card, "clock", mhz); }
int nvmlDeviceGetMemoryBusWidth(Card card, unsigned* bits) { return answer(card, "bus", bits); }

// Only the call's older name, as in drivers before 535.
int nvmlDeviceGetCurrentClocksThrottleReasons(Card card, unsigned long long* reasons) {
    return *reasons = fact(card, "throttle"), OK;
}
