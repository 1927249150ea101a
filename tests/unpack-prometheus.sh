#!/bin/sh
# usage: unpack-prometheus.sh DIRECTORY
# Prints the directory that contains prometheus and promtool. Unless they are installed, unpacks
# Debian's or Ubuntu's package into DIRECTORY, since installing it would start a service.
set -eu

if command -v promtool >/dev/null && installed=$(command -v prometheus); then
    dirname "$installed"
    exit
fi
mkdir -p "$1"
cd "$1"
if [ ! -d usr ]; then
    rm -rf ./*.deb partial
    apt-get -qq download prometheus >&2
    dpkg-deb --extract ./*.deb partial
    mv partial/usr usr
fi
echo "$PWD/usr/bin"
