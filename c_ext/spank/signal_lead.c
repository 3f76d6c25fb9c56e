#include "signal_lead.h"

#include "suggestion.h"

#define MOST_DIGITS 5

static bool is_space(char byte) { return byte == ' ' || (byte >= '\t' && byte <= '\r'); }

static text take_word(text *line) {
    while (line->length && is_space(*line->start)) line->start++, line->length--;
    text word = {line->start, 0};
    while (line->length && !is_space(*line->start)) line->start++, line->length--, word.length++;
    return word;
}

long long sk_lead_of_value(text value) {
    if (!text_take(&value, '@').length) return UNKNOWN;
    size_t digits = 0;
    while (digits < value.length && digits < MOST_DIGITS && value.start[digits] >= '0' && value.start[digits] <= '9')
        digits++;
    return digits ? text_number((text){value.start, digits}) : DEFAULT_LEAD_SECONDS;
}

/* sbatch takes any beginning of an option's name that no other has. */
static bool is_signal_option(text name) {
    return name.length >= strlen("--si") && name.length <= strlen("--signal") &&
           !memcmp(name.start, "--signal", name.length);
}

long long sk_lead_of_script(text script) {
    long long longest = UNKNOWN;
    while (script.start) {
        text line = text_take(&script, '\n'), word = take_word(&line);
        if (word.length && *word.start != '#') break;
        if (!text_is(word, "#SBATCH") && !text_is(word, "#SLURM")) continue;
        while ((word = take_word(&line)).length && *word.start != '#') {
            if (!is_signal_option(text_take(&word, '='))) continue;
            long long lead = sk_lead_of_value(word.start ? word : take_word(&line));
            if (lead > longest) longest = lead;
        }
    }
    return longest;
}
