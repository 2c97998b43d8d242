! A client for `surestep serve`: a thin layer over surestep.h, which describes each call.
! Compile surestep.c with it. Fortran 2008. MIT licence.
module surestep
  use, intrinsic :: iso_c_binding
  use, intrinsic :: iso_fortran_env, only: error_unit
  implicit none
  private
  public :: surestep_server

  integer(c_int), parameter :: observation_part = 0, action_part = 1, mask_part = 2

  ! Once a call has failed or the run is over, `running` is false and the calls do nothing.
  type :: surestep_server
    type(c_ptr), private :: handle = c_null_ptr
  contains
    procedure :: connect, declare, act, act_all, report, end_episode, leave, running, disconnect
  end type

  interface
    type(c_ptr) function c_connect(address, token) bind(c, name="surestep_connect")
      import
      character(kind=c_char), intent(in) :: address(*), token(*)
    end function
    integer(c_int) function c_declare(server, name, observation, action) &
        bind(c, name="surestep_declare")
      import
      type(c_ptr), value :: server
      character(kind=c_char), intent(in) :: name(*), observation(*), action(*)
    end function
    integer(c_int) function c_act_all(server, policy, count, agents, observations, rewards, &
        masks, actions) bind(c, name="surestep_act_all")
      import
      type(c_ptr), value :: server, masks
      integer(c_int), value :: policy, count
      integer(c_int), intent(in) :: agents(*)
      real(c_double), intent(in) :: observations(*), rewards(*)
      real(c_double), intent(inout) :: actions(*)
    end function
    integer(c_int) function c_report(server, policy, agent, name, number) &
        bind(c, name="surestep_report")
      import
      type(c_ptr), value :: server
      integer(c_int), value :: policy, agent
      character(kind=c_char), intent(in) :: name(*)
      real(c_double), value :: number
    end function
    integer(c_int) function c_end(server, policy, agent, observation, reward, truncated) &
        bind(c, name="surestep_end")
      import
      type(c_ptr), value :: server
      integer(c_int), value :: policy, agent, truncated
      real(c_double), intent(in) :: observation(*)
      real(c_double), value :: reward
    end function
    integer(c_int) function c_leave(server, policy, agent) bind(c, name="surestep_leave")
      import
      type(c_ptr), value :: server
      integer(c_int), value :: policy, agent
    end function
    pure integer(c_int) function c_size(server, policy, part) bind(c, name="surestep_size")
      import
      type(c_ptr), value :: server
      integer(c_int), value :: policy, part
    end function
    pure integer(c_int) function c_running(server) bind(c, name="surestep_running")
      import
      type(c_ptr), value :: server
    end function
    integer(c_int) function c_close(server) bind(c, name="surestep_close")
      import
      type(c_ptr), value :: server
    end function
  end interface

contains

  subroutine connect(self, address, token)
    class(surestep_server), intent(inout) :: self
    character(*), intent(in), optional :: address, token
    self%handle = c_connect(c_text(address), c_text(token))
  end subroutine

  integer function declare(self, observation, action, name)
    class(surestep_server), intent(in) :: self
    character(*), intent(in) :: observation, action
    character(*), intent(in), optional :: name
    declare = c_declare(self%handle, c_text(name), c_text(observation), c_text(action))
  end function

  subroutine act(self, policy, observation, reward, action, agent, mask)
    class(surestep_server), intent(in) :: self
    integer, intent(in) :: policy
    real(c_double), intent(in) :: observation(:), reward
    real(c_double), intent(out) :: action(:)
    integer, intent(in), optional :: agent
    logical, intent(in), optional :: mask(:)
    real(c_double) :: actions(size(action), 1)
    logical, allocatable :: masks(:, :)
    if (present(mask)) masks = spread(mask, 2, 1)
    call self%act_all(policy, [int(c_agent(agent))], spread(observation, 2, 1), [reward], &
                      actions, masks)
    action = actions(:, 1)
  end subroutine

  ! Each agent has a column.
  subroutine act_all(self, policy, agents, observations, rewards, actions, masks)
    class(surestep_server), intent(in) :: self
    integer, intent(in) :: policy, agents(:)
    real(c_double), intent(in) :: observations(:, :), rewards(:)
    real(c_double), intent(out) :: actions(:, :)
    logical, intent(in), optional :: masks(:, :)
    integer(c_signed_char), allocatable, target :: bytes(:, :)
    type(c_ptr) :: given
    integer(c_int) :: ignored
    actions = 0
    if (.not. self%running()) return
    call require(size(rewards), size(agents), "rewards")
    call require_columns(shape(observations), observation_part, "observations")
    call require_columns(shape(actions), action_part, "actions")
    given = c_null_ptr
    if (present(masks)) then
      call require_columns(shape(masks), mask_part, "masks")
      bytes = merge(1_c_signed_char, 0_c_signed_char, masks)
      if (size(bytes) > 0) given = c_loc(bytes)
    end if
    ignored = c_act_all(self%handle, int(policy, c_int), size(agents, kind=c_int), &
                        int(agents, c_int), observations, rewards, given, actions)
  contains
    subroutine require_columns(extents, part, what)
      integer, intent(in) :: extents(2)
      integer(c_int), intent(in) :: part
      character(*), intent(in) :: what
      call require(extents(1), int(c_size(self%handle, int(policy, c_int), part)), what)
      call require(extents(2), size(agents), what)
    end subroutine
  end subroutine

  subroutine report(self, policy, name, number, agent)
    class(surestep_server), intent(in) :: self
    integer, intent(in) :: policy
    character(*), intent(in) :: name
    real(c_double), intent(in) :: number
    integer, intent(in), optional :: agent
    integer(c_int) :: ignored
    ignored = c_report(self%handle, int(policy, c_int), c_agent(agent), c_text(name), number)
  end subroutine

  subroutine end_episode(self, policy, observation, reward, truncated, agent)
    class(surestep_server), intent(in) :: self
    integer, intent(in) :: policy
    real(c_double), intent(in) :: observation(:), reward
    logical, intent(in) :: truncated
    integer, intent(in), optional :: agent
    integer(c_int) :: ignored
    if (.not. self%running()) return
    call require(size(observation), int(c_size(self%handle, int(policy, c_int), observation_part)), &
                 "observation")
    ignored = c_end(self%handle, int(policy, c_int), c_agent(agent), observation, reward, &
                    merge(1_c_int, 0_c_int, truncated))
  end subroutine

  subroutine leave(self, policy, agent)
    class(surestep_server), intent(in) :: self
    integer, intent(in) :: policy
    integer, intent(in), optional :: agent
    integer(c_int) :: ignored
    ignored = c_leave(self%handle, int(policy, c_int), c_agent(agent))
  end subroutine

  pure logical function running(self)
    class(surestep_server), intent(in) :: self
    running = c_running(self%handle) /= 0
  end function

  ! After an error it prints that. Then `status` is 1, or without `status` the program stops.
  subroutine disconnect(self, status)
    class(surestep_server), intent(inout) :: self
    integer, intent(out), optional :: status
    integer :: found
    found = c_close(self%handle)
    self%handle = c_null_ptr
    if (present(status)) then
      status = found
    else if (found /= 0) then
      stop 1
    end if
  end subroutine

  subroutine require(found, wanted, what)
    integer, intent(in) :: found, wanted
    character(*), intent(in) :: what
    if (found == wanted) return
    write (error_unit, "(3a, i0, a, i0)") "surestep: ", what, " has the extent ", found, &
      ", and must have ", wanted
    stop 1
  end subroutine

  pure integer(c_int) function c_agent(agent)
    integer, intent(in), optional :: agent
    c_agent = 0
    if (present(agent)) c_agent = int(agent, c_int)
  end function

  pure function c_text(text)
    character(*), intent(in), optional :: text
    character(:, kind=c_char), allocatable :: c_text
    c_text = c_null_char
    if (present(text)) c_text = trim(text) // c_null_char
  end function
end module
