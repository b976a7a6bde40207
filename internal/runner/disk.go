package runner

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

const (
	// writeRate is more bytes a second than a sandbox can write. It sets how soon the next look must be.
	writeRate = 4 << 30
	// bytesPerInode makes free inodes comparable with free bytes. It is mkfs.ext4's ratio.
	bytesPerInode = 16 << 10
	// slack is growth that no command is stopped for.
	slack = 1 << 20
)

// diskWatch holds a running command to its disk limit, and off the disk's reserve. There is no quota without root.
//
// The free space is cheap to read but says nothing of who took it. So it only tells when a walk is due,
// and the walk, which runs aside, tells what this sandbox has.
type diskWatch struct {
	box *box

	started    bool
	firstFree  int64
	firstUsed  int64
	free, used int64 // as at the last walk
	walk       chan int64
	walkStart  time.Time
	nextWalk   time.Time
	// pressed says that the disk is in its reserve, and written is what the sandbox had written when that began.
	pressed bool
	written int64
}

// resume goes on from an earlier call to the same command, which does not answer for what others wrote in between.
func (d *diskWatch) resume() {
	d.firstFree, d.firstUsed = freeSpace(d.box.runner.Data.Run), d.used
}

// look returns how long the command may go unwatched, or why it must end.
func (d *diskWatch) look() (time.Duration, ending) {
	r, limit := d.box.runner, d.box.diskLimit()
	free, reserve, now := freeSpace(r.Data.Run), r.Config.DiskReserve, time.Now()
	if !d.started {
		if d.box.workspace != nil {
			d.used = d.box.workspace.Usage()
		}
		d.started, d.free, d.firstFree, d.firstUsed, d.nextWalk = true, free, free, d.used, now.Add(time.Second)
	}
	full := ending{OutOfDisk, "the host's disk is down to its reserve of " + size(reserve)}

	select {
	case d.used = <-d.walk:
		// Others' deletions can hide growth from the free space, so walks also come by the clock, on a small share of a core.
		d.walk, d.nextWalk = nil, now.Add(max(time.Second, 20*now.Sub(d.walkStart)))
		if d.used > limit {
			return 0, d.box.outOfDisk()
		}
		if free < reserve && d.used > d.firstUsed+slack {
			return 0, full
		}
	default:
	}
	// A deleted file that is only mapped, or on its way through a socket, is found by no walk. But it had to be written.
	if free < reserve && d.firstFree-free > slack {
		if written := d.box.WrittenBytes(); !d.pressed {
			d.pressed, d.written = true, written
		} else if written > d.written+slack {
			return 0, full
		}
	} else {
		d.pressed = false
	}
	// The last resort, for a walk that is too slow or space that none can find, stops whoever is running.
	if free < reserve/2 && d.firstFree-free > reserve/4+slack {
		return 0, full
	}

	taken := d.free - free
	room := min(limit-d.used-max(taken, 0), free-reserve)
	if d.walk == nil && (room < 0 && taken > slack || now.After(d.nextWalk)) {
		walk, b := make(chan int64, 1), d.box // the next command replaces d
		d.walk, d.walkStart, d.free = walk, now, free
		r.background.Go(func() { walk <- b.diskUsage() })
	}
	wait := time.Duration(float64(room) / writeRate * float64(time.Second))
	if d.walk != nil {
		wait = 0
	}
	return min(max(wait, 2*time.Millisecond), 100*time.Millisecond), ending{}
}

// diskUsage takes a tree that cannot be walked for empty: it is being removed.
func (b *box) diskUsage() int64 {
	used, _ := fstree.Usage(b.Scratch)
	if b.workspace != nil {
		own, _ := b.workspace.Measure()
		used += own
	}
	return used + b.DeletedBytes()
}

func freeSpace(path string) int64 {
	var disk unix.Statfs_t
	_ = unix.Statfs(path, &disk)
	free := disk.Bavail * uint64(disk.Bsize)
	if disk.Files > 0 && disk.Ffree < free/bytesPerInode { // some file systems have no fixed number
		free = disk.Ffree * bytesPerInode
	}
	return int64(free)
}
