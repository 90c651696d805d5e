# usage: sh compile.sh COMPILER ARGUMENTS...
#
# Runs a compiler, through ccache if that is installed now. Were CMake to decide, installing ccache would change every
# command line, and so rebuild everything.
set -eu

if command -v ccache >/dev/null; then
  export CCACHE_SLOPPINESS=pch_defines,time_macros CCACHE_PCH_EXTSUM=1
  set -- ccache "$@"
fi

previous='' output=''
for argument; do
  [ "$previous" != -o ] || output=$argument
  previous=$argument
done
case $output in
  *.gch)
    # ccache reads this in place of the precompiled header, whose 300 MB it would hash for every file.
    rm -f "$output.sum"
    "$@"
    checksum=$(sha1sum <"$output")
    echo "$checksum" >"$output.sum"
    ;;
  *) exec "$@" ;;
esac
