/* Looking in a batch job's output for the words of a program that crashed, after which a script can still exit with 0,
 * or of one that went on from earlier work.
 *
 * The script's process opens the files as the job's user, and hands them over. So root opens no path of the user's. */
#pragma once

typedef enum { SHOWS_NOTHING, SHOWS_EARLIER_WORK, SHOWS_CRASH } output_sign;

/* Before the script is forked. */
void sk_output_prepare(void);

/* In the script's process, before its exec. */
void sk_output_hand_over(void);

/* Reads the start and the end of what was written since then. */
output_sign sk_output_sign(void);
