#!/bin/sh
# usage: manual-page.sh PAGE.md NAME.SECTION SUMMARY OUTPUT
# Converts a page of docs/ to a manual page.
set -eu

# Replaces the title with the NAME section that whatis reads, and promotes the other headings.
{
    printf '# NAME\n\n%s - %s\n\n# DESCRIPTION\n' "${2%.*}" "$3"
    sed '1d; s/^##/#/' "$1"
} | lowdown -s -Tman --out-no-smarty --nroff-nolinks --parse-no-metadata --parse-no-super \
    -M "title=${2%.*}" -M "section=${2##*.}" -M source=convd -o "$4.tmp"
# The first line tells man to run tbl.
{ printf '%s\n' "'\\\" t" && cat "$4.tmp"; } | gzip -9n >"$4"
rm "$4.tmp"
