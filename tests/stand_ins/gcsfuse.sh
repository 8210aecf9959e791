#!/bin/sh
# A stand-in for gcsfuse and fusermount3: a bucket is a folder in $STAND_IN_BUCKETS, and a mount is a link to it.
# It takes only the flags that Google's reference for the gcsfuse command lists.
set -e
if [ "${0##*/}" = fusermount3 ]; then
    [ "$1 $2" = "-u -z" ] && [ -L "$3" ] && rm "$3" && mkdir "$3"
    exit
fi
while [ $# -gt 2 ]; do
    case "$1" in
        --only-dir=*) inside=${1#*=} ;;
        --implicit-dirs | --metadata-cache-ttl-secs=* | --metadata-cache-negative-ttl-secs=* | --rename-dir-limit=*) ;;
        -o) shift ;;
        *) echo "Error: unknown flag: $1" >&2; exit 1 ;;
    esac
    shift
done
[ -d "$STAND_IN_BUCKETS/$1" ] || { echo "Error: bucket does not exist" >&2; exit 1; }
mkdir -p "$STAND_IN_BUCKETS/$1/$inside"
rmdir "$2"
ln -s "$STAND_IN_BUCKETS/$1/$inside" "$2"
