/* Looking in a batch job's output for the words of a program that crashed, after which a script can still exit with 0.
 *
 * The script's process opens the files as the job's user, and hands them over. So root opens no path of the user's. */
#pragma once
#include <stdbool.h>

/* Before the script is forked. */
void sk_output_prepare(void);

/* In the script's process, before its exec. */
void sk_output_hand_over(void);

/* Reads the start and the end of what was written since then. */
bool sk_output_shows_crash(void);
