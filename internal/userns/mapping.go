package userns

import (
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	osuser "os/user"
	"strconv"
	"strings"

	"github.com/moby/sys/user"
	"golang.org/x/sync/errgroup"
)

// rootsRange is used by a root that has no range of its own. Neither useradd nor systemd hands it out.
const rootsRange = 0x70000000

// kind is one of the two sorts of id.
type kind struct {
	name string // "uid" or "gid"
	own  int
}

// Map gives the new user namespace of process pid our own ids as 0, and a subordinate range.
// Where it fails, 0 is still mapped if the kernel allows that, and the error says how to get a range.
func Map(pid int) (IDs, error) {
	var ids IDs
	var group errgroup.Group
	group.Go(func() (err error) {
		ids.UID, ids.HostUID, err = kind{"uid", os.Geteuid()}.mapRange(pid)
		return err
	})
	group.Go(func() (err error) {
		ids.GID, ids.HostGID, err = kind{"gid", os.Getegid()}.mapRange(pid)
		return err
	})
	return ids, group.Wait()
}

// Single returns the ids of a sandbox that has no range. It is called outside the new namespace.
func Single() IDs { return IDs{HostUID: os.Geteuid(), HostGID: os.Getegid(), Single: true} }

// mapRange returns where the range starts, in the namespace and on the host.
func (k kind) mapRange(pid int) (inside, host int, err error) {
	if os.Geteuid() == 0 {
		host, err = k.mapAsRoot(pid)
		inside = host
	} else {
		host, err = k.mapByHelper(pid)
		inside = 1
	}
	if err != nil {
		// Anyone may map their own id. If this fails too, the supervisor's first mount says why.
		if k.name == "gid" {
			_ = os.WriteFile(fmt.Sprintf("/proc/%d/setgroups", pid), []byte("deny"), 0)
		}
		_ = k.write(pid, fmt.Sprintf("0 %d 1", k.own))
	}
	return inside, host, err
}

func (k kind) mapByHelper(pid int) (int, error) {
	start, err := k.subordinate()
	if err != nil {
		return 0, err
	}
	helper := "new" + k.name + "map"
	args := strings.Fields(fmt.Sprint(pid, 0, k.own, 1, 1, start, Size))
	out, err := exec.Command(helper, args...).CombinedOutput()
	switch {
	case errors.Is(err, exec.ErrNotFound):
		return 0, fmt.Errorf("%s is not installed (fix: sudo apt-get install uidmap)", helper)
	case err != nil:
		return 0, fmt.Errorf("%s: %w: %s (it must be able to gain privileges: no NoNewPrivileges=, no nosuid mount; "+
			"in a container the range must lie within the container's ids)", helper, err, strings.TrimSpace(string(out)))
	}
	return start, nil
}

// mapAsRoot maps every id to itself, so that root still reaches other users' files.
func (k kind) mapAsRoot(pid int) (int, error) {
	own, err := user.ParseIDMapFile("/proc/self/" + k.name + "_map")
	if err != nil {
		return 0, err
	}
	var lines strings.Builder
	for _, m := range own {
		fmt.Fprintln(&lines, m.ID, m.ID, m.Count)
	}
	starts := []int{rootsRange, 1} // the last is all that the root of a rootless container has
	if start, err := k.subordinate(); err == nil {
		starts = []int{start}
	}
	for _, start := range starts {
		for _, m := range own {
			if m.ID <= int64(start) && int64(start)+Size <= m.ID+m.Count {
				return start, k.write(pid, lines.String())
			}
		}
	}
	return 0, fmt.Errorf("this user namespace has no %d %ss to spare (fix: give the container a larger range)", Size, k.name)
}

func (k kind) write(pid int, lines string) error {
	return os.WriteFile(fmt.Sprintf("/proc/%d/%s_map", pid, k.name), []byte(lines), 0)
}

// subordinate finds the user's first range that is large enough.
func (k kind) subordinate() (int, error) {
	file, number := "/etc/sub"+k.name, strconv.Itoa(os.Geteuid())
	name := number
	if u, err := osuser.Current(); err == nil {
		name = u.Username
	}
	all, err := user.ParseSubIDFile(file)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return 0, fmt.Errorf("read %s: %w", file, err)
	}
	free := int64(100000)
	for _, r := range all {
		if (r.Name == name || r.Name == number) && r.Count >= Size && r.SubID <= math.MaxInt-Size {
			return int(r.SubID), nil
		}
		free = max(free, r.SubID+r.Count)
	}
	return 0, fmt.Errorf("%s gives %s no range of %d ids (fix: sudo usermod --add-subuids %d-%d --add-subgids %[4]d-%[5]d %[2]s)",
		file, name, Size, free, free+Size-1)
}
