/* How long before its time limit a job is sent its --signal. Slurm does not tell a plugin, so this reads its options. */
#pragma once
#include "text.h"

/* Each returns seconds, or UNKNOWN if the text names no signal. */
long long sk_lead_of_value(text value); /* such as B:USR1@600 */
long long sk_lead_of_script(text script); /* the longest that its directives name */
