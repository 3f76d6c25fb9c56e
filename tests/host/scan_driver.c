/* For each line of input, "t", "c" or "r" and a path, scans tasks, cgroups or the tree of process 1, and prints
 * the records in hexadecimal. */
#include <stdio.h>
#include <string.h>

#include "reader.h"

int main(void) {
    char line[4096];
    while (fgets(line, sizeof line, stdin)) {
        struct sk_records records = {0};
        line[strcspn(line, "\n")] = '\0';
        if (line[0] == 'r')
            sk_scan_trees(line + 1, (long long[]){1}, 1, &records);
        else
            (line[0] == 't' ? sk_scan_processes : sk_scan_cgroups)(line + 1, &records);
        for (size_t i = 0; i < records.length; i++) printf("%02x", (unsigned char)records.bytes[i]);
        puts("");
        fflush(stdout);
        sk_free_records(&records);
    }
}
