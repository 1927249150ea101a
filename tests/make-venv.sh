#!/bin/sh
# usage: make-venv.sh DIRECTORY REQUIREMENTS...
# Creates a Python virtual environment, and installs each requirements file that is new or changed.
# A file named *-no-deps.txt is installed without its packages' dependencies.
set -eu

venv=$1
shift
[ -x "$venv/bin/pip" ] || python3 -m venv "$venv"
for requirements in "$@"; do
    stamp=$venv/.has-$(cksum <"$requirements" | cut -d ' ' -f 1)
    if [ ! -e "$stamp" ]; then
        echo "Installing $requirements into $venv"
        case $requirements in *-no-deps.txt) no_deps=yes ;; *) no_deps= ;; esac
        "$venv/bin/pip" install -q --disable-pip-version-check ${no_deps:+--no-deps} -r "$requirements"
        touch "$stamp"
    fi
done
