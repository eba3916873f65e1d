#!/bin/sh
# tools.sh FOLDER PROGRAM=PACKAGE...: puts each program in FOLDER/bin.
# Packages are conda-forge's. Without micromamba, mamba or conda, the programs must be on PATH already.
set -eu
folder=$1
shift
conda=$(command -v micromamba || command -v mamba || command -v conda || true)
rm -rf "$folder"
packages=
for each; do
    [ "$each" = promtool ] || packages="$packages ${each#*=}"
done
if [ -n "$conda" ]; then
    # shellcheck disable=SC2086
    "$conda" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge $packages
fi
mkdir -p "$folder/bin"

for each; do
    program=${each%%=*}
    if [ -x "$folder/bin/$program" ]; then
        continue
    elif found=$(command -v "$program"); then
        ln -s "$found" "$folder/bin/$program"
    elif [ "$program" = promtool ] && command -v apt-get >/dev/null; then
        # conda-forge's Prometheus lacks it. Debian's is only unpacked, since installing it starts a server.
        (
            cd "$folder"
            apt-get download -qq promtool 2>/dev/null || apt-get download -qq prometheus ||
                { echo "promtool is missing: run apt-get update, or put it on PATH" >&2; exit 1; }
            dpkg-deb --fsys-tarfile prom*.deb | tar -x --strip-components 2 ./usr/bin/promtool
            rm prom*.deb
        )
    else
        echo "$program is missing: put it on PATH, or install micromamba" >&2
        exit 1
    fi
done
touch "$folder/.installed"
