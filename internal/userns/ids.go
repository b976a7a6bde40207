// Package userns gives a new user namespace the user's subordinate ids, and says how a sandbox's ids appear there.
package userns

// Size is how many ids a sandbox has: 0 to 65535.
const Size = 65536

// nobody owns what an image gives to an id that a sandbox does not have.
const nobody = 65534

// IDs places a sandbox's ids in the supervisor's user namespace.
type IDs struct {
	// UID and GID are what a sandbox's root is to the supervisor.
	UID, GID int
	// HostUID and HostGID are what it is on the host, and so on disk.
	HostUID, HostGID int
	// Single means there is no range: every id of a sandbox is the supervisor's own.
	Single bool
}

// Owner turns a sandbox's ids into the ones that the supervisor passes to chown.
func (ids IDs) Owner(uid, gid int) (int, int) {
	if ids.Single {
		return 0, 0
	}
	return ids.UID + inRange(uid), ids.GID + inRange(gid)
}

func inRange(id int) int {
	if id < 0 || id >= Size {
		return nobody
	}
	return id
}
