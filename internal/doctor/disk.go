package doctor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"
)

func (d *doctor) disk(path string) {
	var fs unix.Statfs_t
	if err := unix.Statfs(path, &fs); err != nil {
		d.add(failed, checkData, fmt.Sprintf("%s: %v", path, err))
		return
	}
	free := float64(fs.Bavail) * float64(fs.Bsize)
	detail := fmt.Sprintf("%s, with %s free", path, units.BytesSize(free))
	switch reserve := float64(d.config.DiskReserve); {
	case fs.Flags&unix.ST_NOEXEC != 0:
		d.add(failed, checkData, path+" is on a noexec mount, so no image's programs can run")
		d.fix("choose another with --data-dir")
	case free < reserve:
		d.add(failed, checkData, detail+", which is less than disk_reserve ("+units.BytesSize(reserve)+")")
		d.fix("free some space (`sandboxd image prune`), lower disk_reserve, or choose another with --data-dir")
	default:
		d.add(passed, checkData, detail)
	}
}

func (d *doctor) overlay(scratch string) bool {
	err := tryOverlay(scratch)
	if err == nil {
		d.add(passed, checkOverlay, "mounted one in the data directory")
		return true
	}
	d.add(failed, checkOverlay, err.Error())
	if errors.Is(err, unix.ENODEV) {
		d.fix("sudo modprobe overlay")
	} else {
		d.fix("put the data directory on ext4, XFS or Btrfs with --data-dir: not on NFS, a shared folder or " +
			"another overlay, which a container's own files are")
	}
	return false
}

// tryOverlay mounts an overlay as a sandbox's root is mounted, and replaces a lower directory in it,
// which takes the extended attributes that some file systems lack.
func tryOverlay(scratch string) (err error) {
	for _, name := range []string{"lower/dir", "upper", "work", "merged"} {
		if err := os.MkdirAll(filepath.Join(scratch, "overlay", name), 0o700); err != nil {
			return err
		}
	}
	dir, err := os.Open(filepath.Join(scratch, "overlay"))
	if err != nil {
		return err
	}
	defer dir.Close()
	// By descriptor, as a comma or a colon in the path would split the options.
	base := fmt.Sprintf("/proc/self/fd/%d", dir.Fd())
	options := fmt.Sprintf("lowerdir=%s/lower,upperdir=%[1]s/upper,workdir=%[1]s/work,userxattr", base)
	if err := unix.Mount("overlay", base+"/merged", "overlay", 0, options); err != nil {
		return fmt.Errorf("mount an overlay in the data directory: %w", err)
	}
	defer func() { err = errors.Join(err, unix.Unmount(base+"/merged", unix.MNT_DETACH)) }()
	if err := errors.Join(unix.Rmdir(base+"/merged/dir"), unix.Mkdir(base+"/merged/dir", 0o700)); err != nil {
		return fmt.Errorf("write to an overlay in the data directory: %w", err)
	}
	return nil
}
