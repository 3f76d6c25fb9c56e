/* known_size MIB CPU_SECONDS SECONDS [FILE]: holds that much memory for SECONDS, and works for the last CPU_SECONDS.
 * With FILE, the memory is that file, mapped and locked, or with one more word mapped and read. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

int main(int count, char **words) {
    if (count < 4 || count > 6) return 2;
    time_t end = time(NULL) + atoi(words[3]);
    size_t bytes = (size_t)atoi(words[1]) << 20;
    volatile char *memory = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *file = count > 4 ? mmap(NULL, bytes, PROT_READ, MAP_SHARED, open(words[4], O_RDONLY), 0) : NULL;
    if (count == 5 && mlock(file, bytes)) return 3;
    for (size_t at = 0; count == 6 && at < bytes; at += 4096) memory[0] += file[at];
    for (size_t at = 0; count == 4 && at < bytes; at += 4096) memory[at] = 1;
    while (time(NULL) < end - atoi(words[2])) sleep(1);
    while (clock() < atof(words[2]) * CLOCKS_PER_SEC)
        for (int i = 0; i < 1000000; i++) memory[0]++;
    while (time(NULL) < end) usleep(100000);
    return 0;
}
